/* The memory of results, and that which each call in flight has to itself. */
#include "program.h"

#include <sys/mman.h>
#include <unistd.h>

#define HUGE_PAGE ((size_t)2 << 20)
#define ALWAYS_KEPT ((size_t)16 << 20)

typedef struct scratch {
  struct scratch *next;
  tunebook_tensor arena;
  size_t block_count, heap_bytes;
  struct { /* The %Host of tape.ll */
    int64_t (*grow)(struct scratch *, int64_t, int64_t), (*is_interrupted)(void);
    struct scratch *context;
    int64_t due;
  } host;
  struct {
    void *address;
    size_t bytes, asked;
  } blocks[];
} scratch;

void *allocate(size_t bytes) {
  void *memory;
  size_t alignment = bytes < HUGE_PAGE / 2 ? 64 : HUGE_PAGE;
  /* Linux promises memory that it does not have, and then kills the process. */
  int is_vast = alignment > 64 && bytes / getpagesize() > (size_t)sysconf(_SC_PHYS_PAGES);
  if (is_vast || posix_memalign(&memory, alignment, bytes + 1)) {
    fail(TUNEBOOK_NO_MEMORY, "cannot allocate %zu bytes", bytes);
    return NULL;
  }
  if (alignment > 64) madvise(memory, bytes, MADV_HUGEPAGE);
  return memory;
}

/* Gives it room for so many bytes, without keeping what it held. */
int reserve(tunebook_tensor *x, size_t bytes) {
  if (x->data && bytes <= x->capacity) return TUNEBOOK_OK;
  if (bytes < x->capacity / 4 * 5) bytes = x->capacity / 4 * 5; /* For sizes that creep up */
  free(x->data);
  x->data = allocate(bytes);
  x->capacity = x->data ? bytes : 0;
  return x->data ? TUNEBOOK_OK : TUNEBOOK_NO_MEMORY;
}

static int64_t grow(scratch *own, int64_t block, int64_t wanted) {
  size_t held = own->blocks[block].bytes;
  size_t bytes = ((size_t)wanted > held * 3 / 2 ? (size_t)wanted : held * 3 / 2) + 64;
  void *memory = allocate(bytes);
  if (!memory) return 0;
  if (held) memcpy(memory, own->blocks[block].address, held);
  free(own->blocks[block].address);
  own->blocks[block].address = memory, own->blocks[block].bytes = bytes;
  own->heap_bytes += bytes - held;
  return 1;
}

static int64_t never(void) { return 0; }

void free_scratch(scratch *first) {
  for (scratch *next; first; first = next) {
    for (size_t n = 0; n < first->block_count; n++) free(first->blocks[n].address);
    next = first->next;
    free(first->arena.data);
    free(first);
  }
}

int take_scratch(tunebook_model *model, const phase *p, int64_t *frame, scratch **taken) {
  pthread_mutex_lock(&model->lock);
  scratch *own = model->idle;
  if (own) model->idle = own->next, own->next = NULL;
  pthread_mutex_unlock(&model->lock);
  if (!own || own->block_count < p->blocks) {
    free_scratch(own);
    if (!(own = calloc(1, sizeof *own + p->blocks * sizeof *own->blocks)))
      return fail(TUNEBOOK_NO_MEMORY, "out of memory");
    own->block_count = p->blocks;
    own->host.grow = grow, own->host.is_interrupted = never, own->host.context = own;
  }
  if (reserve(&own->arena, frame[ARENA_BYTES])) {
    free_scratch(own);
    return TUNEBOOK_NO_MEMORY;
  }
  frame[ARENA] = (int64_t)own->arena.data, frame[HOST] = (int64_t)&own->host;
  *taken = own;
  return TUNEBOOK_OK;
}

/* As in runtime/staging.py, what is far more than recent calls needed, but for one, is freed. */
void give_back(tunebook_model *model, scratch *own, size_t need) {
  size_t largest = 0, second = 0;
  for (size_t n = 0; n < own->block_count; n++) {
    need += own->blocks[n].asked;
    own->blocks[n].asked = 0;
  }
  pthread_mutex_lock(&model->lock);
  model->needs[model->calls++ % RECENT] = need;
  for (size_t *each = model->needs; each < model->needs + RECENT; each++) {
    if (*each > second) second = *each < largest ? *each : largest;
    if (*each > largest) largest = *each;
  }
  size_t kept = 2 * (model->calls > 1 ? second : largest) + ALWAYS_KEPT;
  own->next = model->idle, model->idle = own;
  for (scratch **at = &model->idle, *each; (each = *at);) {
    if (each->arena.capacity + each->heap_bytes <= kept) {
      at = &each->next;
    } else {
      *at = each->next, each->next = NULL;
      free_scratch(each);
    }
  }
  pthread_mutex_unlock(&model->lock);
}

void tunebook_free(tunebook_results *results) {
  if (!results || !results->tensors) return;
  for (size_t n = 0; n < most_outputs; n++) free(results->tensors[n].data);
  free(results->tensors);
  *results = (tunebook_results){0};
}
