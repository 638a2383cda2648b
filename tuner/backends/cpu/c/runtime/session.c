/* State that passes from one call to the next, as in serving/session.py. */
#include "program.h"

#define LEAST_ROOM 128

/* `held` has each state. One that grows lies in an array that is `room` long on its axis, unless
 * that is 0. `spare` is where a call writes one that is replaced. */
struct tunebook_session {
  tunebook_model *model;
  const program *program;
  int has_started;
  int64_t room, *frame;
  tunebook_tensor *held, *spare;
};

typedef struct {
  int rank, last, rows;
  const int64_t *shape, *order;
  size_t run, to_steps[TUNEBOOK_MAX_RANK], from_steps[TUNEBOOK_MAX_RANK];
} move;

static void copy(const move *m, int axis, char *to, const char *from) {
  if (axis > m->last) {
    memcpy(to, from, m->run);
    return;
  }
  for (int64_t n = 0; n < m->shape[axis]; n++) {
    int64_t source = axis == m->rows ? m->order[n] : n;
    copy(m, axis + 1, to + n * m->to_steps[axis], from + source * m->from_steps[axis]);
  }
}

/* The bytes from one element to the next along each axis. Returns those of the whole. */
static size_t steps_of(const tunebook_tensor *x, size_t item, int axis, int64_t room,
                       size_t *steps) {
  for (int n = x->rank - 1; n >= 0; n--) {
    steps[n] = item;
    item *= n == axis && room ? room : x->shape[n];
  }
  return item;
}

/* Copies a state into its spare: with another room, and with its rows in an `order` if any. */
static int lay_out(tunebook_session *s, size_t n, int64_t room, const int64_t *order, size_t rows) {
  const state *own = s->program->states + n;
  const tunebook_tensor *from = s->held + n;
  tunebook_tensor *to = s->spare + n;
  size_t item = s->program->phases->ports[own->past].item_bytes;
  move m = {.rank = from->rank, .rows = order ? own->rows : -1, .shape = to->shape, .order = order};
  to->rank = from->rank;
  memcpy(to->shape, from->shape, sizeof to->shape);
  if (order) to->shape[own->rows] = rows;
  steps_of(from, item, own->axis, s->room, m.from_steps);
  if (reserve(to, steps_of(to, item, own->axis, room, m.to_steps))) return TUNEBOOK_NO_MEMORY;
  /* What comes after the last axis that is walked lies together on both sides. */
  m.last = own->axis - 1 > m.rows ? own->axis - 1 : m.rows;
  m.run = m.last + 1 < m.rank ? to->shape[m.last + 1] * m.to_steps[m.last + 1] : item;
  copy(&m, 0, to->data, from->data);
  return TUNEBOOK_OK;
}

static void swap(tunebook_session *s, size_t n) {
  tunebook_tensor old = s->held[n];
  s->held[n] = s->spare[n], s->spare[n] = old;
}

static void release(tunebook_tensor *x) {
  free(x->data);
  *x = (tunebook_tensor){0};
}

/* Sizes the frame for what grows to do so in place, with more room if it needs that. */
static int size_with_room(tunebook_session *s, const tunebook_tensor *const *inputs) {
  const program *whole = s->program;
  const phase *p = whole->phases;
  int64_t needed = -1;
  if (s->room && !work_out_sizes(p, inputs, s->room, s->frame)) return TUNEBOOK_OK;
  int code = work_out_sizes(p, inputs, 0, s->frame);
  for (const state *x = whole->states; !code && x < whole->states + whole->state_count; x++) {
    if (x->kind != GROWS) continue;
    int64_t length = s->frame[p->ports[p->inputs + x->present].shape + x->axis];
    if (length > needed) needed = length;
  }
  if (code || needed < 0) return code;
  int64_t room = needed * 3 / 2 > LEAST_ROOM ? needed * 3 / 2 : LEAST_ROOM;
  for (size_t n = 0; n < whole->state_count; n++)
    if (whole->states[n].kind == GROWS && (code = lay_out(s, n, room, NULL, 0))) return code;
  for (size_t n = 0; n < whole->state_count; n++)
    if (whole->states[n].kind == GROWS) swap(s, n), release(s->spare + n);
  return work_out_sizes(p, inputs, s->room = room, s->frame);
}

/* Before the first call, a state is empty, or zeros. Some sizes are those of the `inputs`. */
static int start_states(tunebook_session *s, const tunebook_tensor *const *inputs) {
  const phase *p = s->program->phases;
  memset(s->frame, 0, p->registers * sizeof *s->frame);
  for (size_t n = 0; n < p->inputs; n++)
    if (inputs[n]) memcpy(s->frame + p->ports[n].shape, inputs[n]->shape, inputs[n]->rank * 8);
  for (size_t n = 0; n < s->program->state_count; n++) {
    const state *own = s->program->states + n;
    tunebook_tensor *x = s->held + n;
    size_t bytes = p->ports[own->past].item_bytes;
    if (own->present < 0) continue;
    x->rank = p->ports[own->past].declared.rank;
    for (int axis = 0; axis < x->rank; axis++) {
      x->shape[axis] = own->starts[axis] < 0 ? s->frame[~own->starts[axis]] : own->starts[axis];
      if (__builtin_mul_overflow(bytes, x->shape[axis], &bytes)) bytes = SIZE_MAX / 2;
    }
    if (reserve(x, bytes)) return TUNEBOOK_NO_MEMORY;
    memset(x->data, 0, bytes);
  }
  return TUNEBOOK_OK;
}

/* Copies the inputs of the first call that hold for the whole session. */
static int keep_inputs(tunebook_session *s, const phase *p, const tunebook_tensor *const *inputs) {
  for (size_t n = 0; n < s->program->state_count; n++) {
    const state *own = s->program->states + n;
    const port *past = s->program->phases->ports + own->past;
    size_t steps[TUNEBOOK_MAX_RANK];
    if (own->present >= 0 || own->first_present >= 0) continue;
    const tunebook_tensor *x = inputs[find_port(p, past->declared.name)];
    if (!x) return fail(TUNEBOOK_BAD_ARGUMENT, "input '%s' is missing", past->declared.name);
    size_t bytes = steps_of(x, past->item_bytes, -1, 0, steps);
    if (reserve(s->held + n, bytes)) return TUNEBOOK_NO_MEMORY;
    s->held[n].rank = x->rank;
    memcpy(s->held[n].shape, x->shape, sizeof x->shape);
    if (bytes) memcpy(s->held[n].data, x->data, bytes);
  }
  return TUNEBOOK_OK;
}

int tunebook_session_run(tunebook_session *s, const tunebook_tensor *given, size_t count,
                         tunebook_results *results) {
  if (!s) return fail(TUNEBOOK_BAD_ARGUMENT, "the session is NULL");
  const program *whole = s->program;
  const int is_first = !s->has_started && whole->phase_count > 1;
  const phase *p = whole->phases + is_first;
  const tunebook_tensor *inputs[p->inputs + 1];
  tunebook_tensor *outputs[p->outputs];
  size_t shown = 0;
  int code = bind_inputs(whole, p, given, count, results, inputs);
  if (!code && !s->has_started) {
    s->room = 0;
    if (!(code = keep_inputs(s, p, inputs)) && !is_first) code = start_states(s, inputs);
  }
  if (code) return code;

  memset(outputs, 0, sizeof outputs);
  for (size_t n = 0; n < whole->state_count; n++) {
    const state *own = whole->states + n;
    int present = is_first ? own->first_present : own->present;
    if (present >= 0) outputs[present] = (own->kind == IS_REPLACED ? s->spare : s->held) + n;
    if (is_first) continue;
    if (!inputs[own->past]) inputs[own->past] = s->held + n;
    else if (own->present >= 0 || own->first_present >= 0)
      return fail(TUNEBOOK_BAD_ARGUMENT, "the session supplies '%s' itself", inputs[own->past]->name);
  }
  for (size_t n = 0; n < p->outputs; n++)
    if (!outputs[n]) outputs[n] = results->tensors + shown++;
  code = is_first ? work_out_sizes(p, inputs, 0, s->frame) : size_with_room(s, inputs);
  if (code || (code = execute(s->model, p, inputs, outputs, s->frame))) return code;
  for (size_t n = 0; n < whole->state_count; n++)
    if (whole->states[n].kind == IS_REPLACED) swap(s, n);
  s->has_started = 1, results->count = shown;
  return TUNEBOOK_OK;
}

int tunebook_session_reorder(tunebook_session *s, const int64_t *rows, size_t count) {
  if (!s || !rows || !count) return fail(TUNEBOOK_BAD_ARGUMENT, "give a session and some rows");
  const program *whole = s->program;
  size_t moved = 0;
  for (size_t n = 0; s->has_started && n < whole->state_count; n++) {
    const state *own = whole->states + n;
    if (own->rows < 0) continue;
    long long held = s->held[n].shape[own->rows];
    if (whole->phases->ports[own->past].declared.shape[own->rows] >= 0 && (long long)count != held)
      return fail(TUNEBOOK_BAD_ARGUMENT, "the model's batch is fixed at %lld", held);
    for (const int64_t *row = rows; row < rows + count; row++)
      if (*row < 0 || *row >= held)
        return fail(TUNEBOOK_BAD_ARGUMENT, "there is no row %lld: the session has %lld",
                    (long long)*row, held);
    if (lay_out(s, n, s->room, rows, count)) return TUNEBOOK_NO_MEMORY;
    moved++;
  }
  if (!moved) return fail(TUNEBOOK_BAD_ARGUMENT, "the session has no rows to reorder");
  for (size_t n = 0; n < whole->state_count; n++)
    if (whole->states[n].rows >= 0) swap(s, n);
  return TUNEBOOK_OK;
}

const tunebook_tensor *tunebook_session_input(const tunebook_session *s, size_t n) {
  const program *whole = s->program;
  const phase *p = whole->phases + (!s->has_started && whole->phase_count > 1);
  for (size_t at = 0; at < p->inputs; at++) {
    int is_supplied = p->ports[at].is_fixed;
    for (const state *x = whole->states; x < whole->states + whole->state_count; x++)
      is_supplied |= p == whole->phases && x->past == (int)at && (s->has_started || x->present >= 0);
    if (!is_supplied && !n--) return &p->ports[at].declared;
  }
  return NULL;
}

int tunebook_session_open(tunebook_model *model, tunebook_session **opened) {
  if (!model || !opened) return fail(TUNEBOOK_BAD_ARGUMENT, "the model or the session is NULL");
  const program *whole = model->program;
  size_t registers = whole->phases[0].registers + whole->phases[whole->phase_count - 1].registers;
  *opened = NULL;
  if (!whole->state_count)
    return fail(TUNEBOOK_BAD_ARGUMENT, "the model has no input past_key_values.X with an output "
                "present.X, so it has no sessions");
  tunebook_session *s = calloc(1, sizeof *s + 2 * whole->state_count * sizeof *s->held +
                                      registers * sizeof *s->frame);
  if (!s) return fail(TUNEBOOK_NO_MEMORY, "out of memory");
  s->model = model, s->program = whole;
  s->held = (tunebook_tensor *)(s + 1), s->spare = s->held + whole->state_count;
  s->frame = (int64_t *)(s->spare + whole->state_count);
  *opened = s;
  return TUNEBOOK_OK;
}

void tunebook_session_reset(tunebook_session *s) {
  if (!s) return;
  for (size_t n = 0; n < 2 * s->program->state_count; n++) release(s->held + n);
  s->has_started = 0;
}

void tunebook_session_close(tunebook_session *s) {
  tunebook_session_reset(s);
  free(s);
}
