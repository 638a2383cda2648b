/* What this machine can run, and on how many threads. It is compiled for the plainest CPU. */
#include "program.h"

#include <sched.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MAX_THREADS 1024

#ifdef __x86_64__
#include <cpuid.h>

enum { OSXSAVE = 27, TILE_DATA = 18, REQUEST_PERMISSION = 0x1023 };

static int has(const feature *f) {
  unsigned words[4], saved = 0, high;
  __cpuid(1, words[0], words[1], words[2], words[3]);
  if (words[2] >> OSXSAVE & 1) __asm__ volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
  if ((saved & f->saved_registers) != f->saved_registers) return 0;
  /* Linux kills a process that uses AMX without asking. */
  if (f->saved_registers >> TILE_DATA && syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA))
    return 0;
  return __get_cpuid_count(f->leaf, f->subleaf, words, words + 1, words + 2, words + 3) &&
         words[f->word] >> f->bit & 1;
}
#else
#include <sys/auxv.h>

static int has(const feature *f) { return getauxval(f->leaf) >> f->bit & 1; }
#endif

int choose_program(const program **chosen) {
  char lacking[512];
  for (const program *p = programs; p < programs + program_count; p++) {
    char *end = lacking;
    for (const feature *f = p->features; f < p->features + p->feature_count; f++)
      if (!has(f)) end += sprintf(end, "%s%s", end == lacking ? "" : ", ", f->name);
    *chosen = p;
    if (end == lacking) return TUNEBOOK_OK;
  }
  return fail(TUNEBOOK_UNSUPPORTED_CPU, "the model was compiled for '%s', and this CPU lacks %s",
              (*chosen)->target, lacking);
}

/* Reads up to two numbers from a file, and returns how many. */
static int read_numbers(const char *path, long *first, long *second) {
  FILE *file = fopen(path, "re");
  int count = file ? fscanf(file, "%ld %ld", first, second) : 0;
  if (file) fclose(file);
  return count;
}

/* The CPUs of the affinity, within the container's quota. */
static long allowed_threads(void) {
  cpu_set_t cpus;
  long quota = 0, period = 0, unused;
  long count = sched_getaffinity(getpid(), sizeof cpus, &cpus) ? MAX_THREADS : CPU_COUNT(&cpus);
  if (read_numbers("/sys/fs/cgroup/cpu.max", &quota, &period) < 2) {
    read_numbers("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", &quota, &unused);
    read_numbers("/sys/fs/cgroup/cpu/cpu.cfs_period_us", &period, &unused);
  }
  long granted = quota > 0 && period > 0 ? (quota + period - 1) / period : count;
  return granted < count ? granted : count;
}

static void start_once(void) {
  limit = allowed_threads();
  pthread_atfork(NULL, NULL, reset);
}

void start_pool(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, start_once);
}

void tunebook_set_threads(int threads) {
  long allowed = allowed_threads();
  start_pool();
  __atomic_store_n(&limit, threads > 0 && threads < allowed ? threads : allowed, __ATOMIC_RELAXED);
}
