/* Opens a model: maps and checks its weights, and fills in the addresses in its tables. */
#include "program.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

/* As `checksum` in weights.py. It is as quick as reading the pages, which a call must do anyway. */
static uint64_t checksum(const uint64_t *words, size_t count) {
  uint64_t total = 0;
  for (size_t n = 0; n < count; n++) total += (words[n] ^ words[n] >> 32) * (2 * n + 1);
  return total;
}

static int map_weights(tunebook_model *model, const char *path) {
  const program *p = model->program;
  struct stat status;
  int file = open(path, O_RDONLY | O_CLOEXEC), code = TUNEBOOK_BAD_WEIGHTS;
  void *pages = MAP_FAILED;
  if (file < 0 || fstat(file, &status))
    fail(code, "cannot open '%s': %s", path, strerror(errno));
  else if ((uint64_t)status.st_size != file_bytes)
    fail(code, "'%s' has %lld bytes, and this library's weights have %llu", path,
         (long long)status.st_size, (unsigned long long)file_bytes);
  else if ((pages = mmap(NULL, p->weights_bytes, PROT_READ, MAP_PRIVATE | MAP_POPULATE, file,
                         p->weights_start)) == MAP_FAILED)
    fail(code, "cannot map '%s': %s", path, strerror(errno));
  else if (checksum(pages, p->weights_bytes / 8) != p->checksum)
    fail(code, "'%s' is damaged, or was not written with this library", path);
  else
    code = TUNEBOOK_OK;
  if (file >= 0) close(file);
  model->weights = pages == MAP_FAILED ? NULL : pages;
  return code;
}

static int64_t *relocated(const phase *p, const char *weights) {
  int64_t *table = allocate((p->words + p->counter_count) * sizeof *table);
  if (!table) return NULL;
  memcpy(table, p->table, p->words * sizeof *table);
  for (const relocation *r = p->relocations; r < p->relocations + p->relocation_count; r++) {
    int64_t *word = table + r->word;
    *word = r->kind == IN_TABLE     ? (int64_t)(table + *word)
            : r->kind == IN_WEIGHTS ? (int64_t)(weights + *word)
                                    : (int64_t)functions[*word];
  }
  for (size_t n = 0; n < p->counter_count; n++) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    uint32_t chance = (now.tv_nsec ^ now.tv_sec << 20 ^ getpid()) * 2654435761u + n * 40503u;
    table[p->words + n] = p->counters[n].is_seeded ? p->counters[n].seed : chance;
  }
  return table;
}

int tunebook_open(const char *weights, tunebook_model **opened) {
  char beside[PATH_MAX + 16];
  Dl_info library;
  if (!opened) return fail(TUNEBOOK_BAD_ARGUMENT, "the place for the model is NULL");
  *opened = NULL;
  if (!weights) {
    const char *own = dladdr(programs, &library) ? library.dli_fname : "";
    const char *slash = strrchr(own, '/');
    snprintf(beside, sizeof beside, "%.*smodel.weights", slash ? (int)(slash - own) + 1 : 0, own);
    weights = beside;
  }
  tunebook_model *model = calloc(1, sizeof *model);
  if (!model) return fail(TUNEBOOK_NO_MEMORY, "out of memory");
  pthread_mutex_init(&model->lock, NULL);
  int code = choose_program(&model->program);
  if (!code) code = map_weights(model, weights);
  for (size_t n = 0; !code && n < model->program->phase_count; n++)
    if (!(model->tables[n] = relocated(model->program->phases + n, model->weights)))
      code = TUNEBOOK_NO_MEMORY;
  if (code) {
    tunebook_close(model);
    return code;
  }
  start_pool();
  *opened = model;
  return TUNEBOOK_OK;
}

void tunebook_close(tunebook_model *model) {
  if (!model) return;
  if (model->weights) munmap(model->weights, model->program->weights_bytes);
  free_scratch(model->idle);
  free(model->tables[0]);
  free(model->tables[1]);
  pthread_mutex_destroy(&model->lock);
  free(model);
}

const char *tunebook_target(const tunebook_model *model) { return model->program->target; }
