/* A model that tunebook has compiled. Link with libmodel.so, and keep model.weights beside it.
 *
 * A function that can fail returns TUNEBOOK_OK or a code, and tunebook_error() then says why.
 * Any number of threads may run one model at once. A session serves one call at a time. */
#ifndef TUNEBOOK_MODEL_H
#define TUNEBOOK_MODEL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
  TUNEBOOK_OK,
  TUNEBOOK_BAD_ARGUMENT,    /* Such as an input's name, type or shape */
  TUNEBOOK_BAD_DATA,        /* Such as an index that is out of range */
  TUNEBOOK_BAD_WEIGHTS,     /* The file is missing, damaged or another library's */
  TUNEBOOK_UNSUPPORTED_CPU,
  TUNEBOOK_NO_MEMORY
};

#define TUNEBOOK_MAX_RANK 16

/* Its elements lie in C's order. `dtype` is as NumPy names it: "float32", "int64" and so on. */
typedef struct {
  const char *name, *dtype;
  int rank;
  int64_t shape[TUNEBOOK_MAX_RANK];
  void *data;
  size_t capacity; /* The library's own */
} tunebook_tensor;

/* Start it as {0}. A call fills it, and the next one that is given it uses its memory again. */
typedef struct {
  size_t count;
  tunebook_tensor *tensors;
} tunebook_results;

typedef struct tunebook_model tunebook_model;
typedef struct tunebook_session tunebook_session;

/* Why this thread's last call failed. */
const char *tunebook_error(void);

/* `weights` is a path, or NULL for model.weights in the library's folder. */
int tunebook_open(const char *weights, tunebook_model **model);
/* After its sessions are closed and its calls have returned. */
void tunebook_close(tunebook_model *model);
/* The CPU that the code in use was compiled for. */
const char *tunebook_target(const tunebook_model *model);
/* Lets all calls together use at most so many threads. 0 is as many as the process may use. */
void tunebook_set_threads(int threads);

/* Describes input `n`, with -1 for a size that may change. NULL after the last. */
const tunebook_tensor *tunebook_input(const tunebook_model *model, size_t n);
/* The inputs go by name, in any order. */
int tunebook_run(tunebook_model *model, const tunebook_tensor *inputs, size_t count,
                 tunebook_results *results);
void tunebook_free(tunebook_results *results);

/* A session feeds each output present.X back as the input past_key_values.X, and takes and gives
 * the rest. A call that fails leaves the state as it was, except in a cache of fixed length. */
int tunebook_session_open(tunebook_model *model, tunebook_session **session);
void tunebook_session_close(tunebook_session *session);
const tunebook_tensor *tunebook_session_input(const tunebook_session *session, size_t n);
int tunebook_session_run(tunebook_session *session, const tunebook_tensor *inputs, size_t count,
                         tunebook_results *results);
/* From now on, row n continues what was row rows[n]. Rows may be repeated or left out. */
int tunebook_session_reorder(tunebook_session *session, const int64_t *rows, size_t count);
void tunebook_session_reset(tunebook_session *session);

#ifdef __cplusplus
}
#endif
#endif
