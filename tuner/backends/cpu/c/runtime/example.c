/* Runs the model on .npy files, and writes each output as NAME.npy.
 *
 *   cc example.c -o example -L. -lmodel -Wl,-rpath,'$ORIGIN'
 *   ./example first_input.npy second_input.npy ...
 *
 * With --session first, the files are the inputs of one call after another, and the outputs are
 * those of the last. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

static const struct {
  const char *dtype, *descr;
} TYPES[] = {{"float32", "<f4"}, {"float64", "<f8"}, {"float16", "<f2"}, {"bfloat16", "<V2"},
             {"int64", "<i8"},   {"int32", "<i4"},   {"int16", "<i2"},   {"int8", "|i1"},
             {"uint64", "<u8"},  {"uint32", "<u4"},  {"uint16", "<u2"},  {"uint8", "|u1"},
             {"bool", "|b1"}};
#define TYPE_COUNT (sizeof TYPES / sizeof *TYPES)

static void quit(const char *subject, const char *complaint) {
  fprintf(stderr, "error: %s%s\n", subject, complaint);
  exit(1);
}

static void check(int code) {
  if (code != TUNEBOOK_OK) quit("", tunebook_error());
}

static size_t bytes_of(const tunebook_tensor *x, const char *descr) {
  size_t bytes = descr[2] - '0';
  for (int axis = 0; axis < x->rank; axis++)
    if (__builtin_mul_overflow(bytes, x->shape[axis], &bytes)) quit(x->name, " is too large");
  return bytes;
}

/* That is how NumPy saves a transposed array. */
static void from_fortran_order(tunebook_tensor *x, size_t bytes, size_t item) {
  char *ordered = malloc(bytes + 1);
  if (!ordered) quit(x->name, " is too large");
  for (size_t n = 0; n < bytes / item; n++) {
    size_t place = 0, rest = n;
    for (int axis = 0; axis < x->rank; rest /= x->shape[axis++])
      place = place * x->shape[axis] + rest % x->shape[axis];
    memcpy(ordered + place * item, (char *)x->data + n * item, item);
  }
  free(x->data);
  x->data = ordered;
}

static tunebook_tensor read_npy(const char *path, const char *name) {
  tunebook_tensor x = {.name = name};
  unsigned char start[12] = {0};
  char header[4096] = "", *at, *end;
  FILE *file = fopen(path, "rb");
  if (!file) quit(path, " cannot be opened");
  if (fread(start, 1, 10, file) < 10 || memcmp(start, "\x93NUMPY", 6) ||
      (start[6] > 1 && fread(start + 10, 1, 2, file) < 2))
    quit(path, " is not a .npy file");
  size_t length = start[8] | start[9] << 8 | start[10] << 16 | (size_t)start[11] << 24, type = 0;
  if (length >= sizeof header || fread(header, 1, length, file) < length ||
      !(at = strchr(header, '(')))
    quit(path, " has a damaged header");
  while (type < TYPE_COUNT && !strstr(header, TYPES[type].descr)) type++;
  if (type == TYPE_COUNT) quit(path, " does not hold little-endian numbers");
  for (at++; x.rank < TUNEBOOK_MAX_RANK; at = end + (*end == ','), x.rank++)
    if (x.shape[x.rank] = strtoll(at, &end, 10), end == at) break;
  size_t bytes = bytes_of(&x, TYPES[type].descr);
  x.dtype = TYPES[type].dtype;
  if (!(x.data = malloc(bytes + 1)) || fread(x.data, 1, bytes, file) < bytes)
    quit(path, " is cut short");
  fclose(file);
  if (strstr(header, "True")) from_fortran_order(&x, bytes, TYPES[type].descr[2] - '0');
  return x;
}

static void write_npy(const tunebook_tensor *x) {
  char path[256], header[1024];
  size_t type = 0;
  while (strcmp(TYPES[type].dtype, x->dtype)) type++;
  snprintf(path, sizeof path, "%.250s.npy", x->name);
  for (char *slash; (slash = strchr(path, '/'));) *slash = '_';
  int length = sprintf(header, "{'descr': '%s', 'fortran_order': False, 'shape': (",
                       TYPES[type].descr);
  for (int axis = 0; axis < x->rank; axis++)
    length += sprintf(header + length, "%lld,", (long long)x->shape[axis]);
  length += sprintf(header + length, ")}%*s\n", 63 - (length + 12) % 64, "");
  size_t bytes = bytes_of(x, TYPES[type].descr);
  FILE *file = fopen(path, "wb");
  if (!file || fprintf(file, "\x93NUMPY%c%c%c%c%s", 1, 0, length & 255, length >> 8, header) < 0 ||
      fwrite(x->data, 1, bytes, file) < bytes || fclose(file))
    quit(path, " cannot be written");
}

int main(int argc, char **argv) {
  tunebook_model *model;
  tunebook_session *session = NULL;
  tunebook_results results = {0};
  tunebook_tensor *inputs = calloc(argc, sizeof *inputs);
  char **path = argv + 1;

  check(tunebook_open(NULL, &model));
  if (*path && !strcmp(*path, "--session")) check(tunebook_session_open(model, &session)), path++;
  do {
    const tunebook_tensor *wanted;
    size_t n = 0;
    for (; (wanted = session ? tunebook_session_input(session, n) : tunebook_input(model, n)); n++) {
      if (!*path) quit("give a .npy file for the input ", wanted->name);
      inputs[n] = read_npy(*path++, wanted->name);
    }
    if (*path && (!session || !n)) quit(*path, " is one file too many");
    check(session ? tunebook_session_run(session, inputs, n, &results)
                  : tunebook_run(model, inputs, n, &results));
    while (n) free(inputs[--n].data);
  } while (*path);
  for (size_t n = 0; n < results.count; n++) write_npy(results.tensors + n);

  free(inputs);
  tunebook_free(&results);
  tunebook_session_close(session);
  tunebook_close(model);
  return 0;
}
