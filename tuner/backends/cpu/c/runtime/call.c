/* One call of a model: the same tapes and steps that serving/entry.py runs. */
#include "program.h"

#include <stdarg.h>
#include <stdio.h>

static pthread_key_t messages;
static const char *const NO_MESSAGE = "";
#define MESSAGE_BYTES 2048

/* Not `_Thread_local`, which would make the library need the dynamic linker's own. */
__attribute__((constructor)) static void make_key(void) { pthread_key_create(&messages, free); }

int fail(int code, const char *format, ...) {
  va_list arguments;
  char *message = pthread_getspecific(messages);
  if (!message && !(message = malloc(MESSAGE_BYTES))) return code;
  pthread_setspecific(messages, message);
  va_start(arguments, format);
  vsnprintf(message, MESSAGE_BYTES, format, arguments);
  va_end(arguments);
  return code;
}

const char *tunebook_error(void) {
  const char *message = pthread_getspecific(messages);
  return message ? message : NO_MESSAGE;
}

/* The position of the input that has this name, or -1. */
int find_port(const phase *p, const char *name) {
  for (size_t n = 0; n < p->inputs; n++)
    if (!strcmp(p->ports[n].declared.name, name)) return (int)n;
  return -1;
}

static int require_fit(const tunebook_tensor *x, const port *to, const tunebook_results *results) {
  const tunebook_tensor *declared = &to->declared;
  int is_empty = 0;
  if (!x->dtype || strcmp(x->dtype, declared->dtype))
    return fail(TUNEBOOK_BAD_ARGUMENT, "input '%s' must have dtype %s, not %s", x->name,
                declared->dtype, x->dtype ? x->dtype : "NULL");
  if (x->rank != declared->rank)
    return fail(TUNEBOOK_BAD_ARGUMENT, "input '%s' must have %d axes, not %d", x->name,
                declared->rank, x->rank);
  for (int axis = 0; axis < x->rank; axis++) {
    if (x->shape[axis] < 0)
      return fail(TUNEBOOK_BAD_ARGUMENT, "axis %d of input '%s' has no size", axis, x->name);
    is_empty |= !x->shape[axis];
  }
  if (!is_empty && (!x->data || (uintptr_t)x->data % to->item_bytes))
    return fail(TUNEBOOK_BAD_ARGUMENT, "the data of input '%s' is NULL or misaligned", x->name);
  for (const tunebook_tensor *y = results->tensors; y < results->tensors + most_outputs; y++)
    if ((uintptr_t)x->data - (uintptr_t)y->data < y->capacity)
      return fail(TUNEBOOK_BAD_ARGUMENT, "input '%s' lies in the results, which this call would "
                  "overwrite: use a second tunebook_results", x->name);
  return TUNEBOOK_OK;
}

/* Puts what the caller has `given` in the order of the ports, with NULL for the others. What only
 * another phase reads is passed over. */
int bind_inputs(const program *whole, const phase *p, const tunebook_tensor *given, size_t count,
                tunebook_results *results, const tunebook_tensor **bound) {
  if (!results || (count && !given))
    return fail(TUNEBOOK_BAD_ARGUMENT, "the inputs or the results are NULL");
  results->count = 0;
  if (!results->tensors && !(results->tensors = calloc(most_outputs, sizeof *results->tensors)))
    return fail(TUNEBOOK_NO_MEMORY, "out of memory");
  for (size_t n = 0; n < p->inputs; n++)
    bound[n] = p->ports[n].is_fixed ? &p->ports[n].declared : NULL;
  for (const tunebook_tensor *x = given; x < given + count; x++) {
    const char *name = x->name ? x->name : "";
    const phase *other = whole->phases + (p == whole->phases) * (whole->phase_count - 1);
    int n = find_port(p, name), code;
    if (n < 0 && find_port(other, name) < 0)
      return fail(TUNEBOOK_BAD_ARGUMENT, "there is no input '%s': %s", name, p->takes);
    if (n < 0) continue;
    if (bound[n]) return fail(TUNEBOOK_BAD_ARGUMENT, "input '%s' is given twice", name);
    if ((code = require_fit(x, p->ports + n, results))) return code;
    bound[n] = x;
  }
  return TUNEBOOK_OK;
}

static int refuse_shapes(const phase *p, const tunebook_tensor *const *inputs, const char *why) {
  char shapes[MESSAGE_BYTES / 2] = "";
  size_t end = 0;
  /* One shape takes at most 22 characters an axis. */
  for (size_t n = 0; n < p->inputs && end + 24 * TUNEBOOK_MAX_RANK < sizeof shapes; n++) {
    end += sprintf(shapes + end, "%s[", n ? ", " : "");
    for (int axis = 0; axis < inputs[n]->rank; axis++)
      end += sprintf(shapes + end, "%s%lld", axis ? "," : "", (long long)inputs[n]->shape[axis]);
    end += sprintf(shapes + end, "]");
  }
  return fail(TUNEBOOK_BAD_ARGUMENT, "the shapes %s %s: %s", shapes, why, p->takes);
}

/* Fills the frame with all that follows from the inputs' shapes. */
int work_out_sizes(const phase *p, const tunebook_tensor *const *inputs, int64_t room,
                   int64_t *frame) {
  memcpy(frame, p->frame, p->registers * sizeof *frame);
  frame[p->room] = room;
  for (size_t n = 0; n < p->inputs; n++) {
    const port *to = p->ports + n;
    if (!inputs[n])
      return fail(TUNEBOOK_BAD_ARGUMENT, "input '%s' is missing: %s", to->declared.name, p->takes);
    memcpy(frame + to->shape, inputs[n]->shape, to->declared.rank * sizeof *frame);
  }
  if (!run(p->sizing, frame)) return refuse_shapes(p, inputs, "do not fit");
  for (size_t n = 0; n < p->key_count; n++)
    if (p->keys[n] == frame[KEY]) return TUNEBOOK_OK;
  return refuse_shapes(p, inputs, "would make a tensor empty or vast");
}

/* An output that is an input too has room already. Outputs get their shapes only on success. */
int execute(tunebook_model *model, const phase *p, const tunebook_tensor *const *inputs,
            tunebook_tensor *const *outputs, int64_t *frame) {
  const port *ports = p->ports + p->inputs;
  struct scratch *scratch;
  int code = TUNEBOOK_OK;
  for (size_t n = 0; n < p->inputs; n++) frame[p->ports[n].address] = (int64_t)inputs[n]->data;
  for (size_t n = 0; n < p->outputs; n++) {
    if (ports[n].is_late) continue;
    if ((code = reserve(outputs[n], frame[ports[n].bytes]))) return code;
    frame[ports[n].address] = (int64_t)outputs[n]->data;
  }
  if ((code = take_scratch(model, p, frame, &scratch))) return code;
  int64_t *table = model->tables[p - model->program->phases];
  for (size_t n = 0; n < p->counter_count; n++)
    frame[p->counters[n].address] = (int64_t)(table + p->words + n);
  run(p->placing, frame);
  int64_t failed = steps(table, frame, NULL);
  if (failed >= 0) code = fail(TUNEBOOK_BAD_DATA, "%s", p->failures[failed]);
  for (size_t n = 0; !code && n < p->outputs; n++)
    if (ports[n].is_late && !(code = reserve(outputs[n], frame[ports[n].bytes])))
      memcpy(outputs[n]->data, (void *)frame[ports[n].address], frame[ports[n].bytes]);
  give_back(model, scratch, frame[ARENA_BYTES]);
  for (size_t n = 0; !code && n < p->outputs; n++) {
    tunebook_tensor *x = outputs[n];
    x->name = ports[n].declared.name, x->dtype = ports[n].declared.dtype;
    x->rank = ports[n].declared.rank;
    memcpy(x->shape, frame + ports[n].shape, x->rank * sizeof *frame);
  }
  return code;
}

/* Outside a session, a decoder runs as it does at its first call. */
static const phase *opening(const tunebook_model *model) {
  return model->program->phases + model->program->phase_count - 1;
}

const tunebook_tensor *tunebook_input(const tunebook_model *model, size_t n) {
  const phase *p = opening(model);
  for (const port *each = p->ports; each < p->ports + p->inputs; each++)
    if (!each->is_fixed && !n--) return &each->declared;
  return NULL;
}

int tunebook_run(tunebook_model *model, const tunebook_tensor *given, size_t count,
                 tunebook_results *results) {
  if (!model) return fail(TUNEBOOK_BAD_ARGUMENT, "the model is NULL");
  const phase *p = opening(model);
  const tunebook_tensor *inputs[p->inputs + 1];
  tunebook_tensor *outputs[p->outputs];
  int64_t *frame = allocate(p->registers * sizeof *frame);
  int code = frame ? bind_inputs(model->program, p, given, count, results, inputs)
                   : TUNEBOOK_NO_MEMORY;
  for (size_t n = 0; !code && n < p->outputs; n++) outputs[n] = results->tensors + n;
  if (!code) code = work_out_sizes(p, inputs, 0, frame);
  if (!code) code = execute(model, p, inputs, outputs, frame);
  if (!code) results->count = p->outputs;
  free(frame);
  return code;
}
