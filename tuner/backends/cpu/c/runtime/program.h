/* The tables that tables.py writes for a model, and what the files of the run time share. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

enum { ARENA, ARENA_BYTES, KEY, WORKSPACE, TURN, HOST }; /* As in runtime/device.py */

/* An input or an output, with its registers. `fixed` is an input that callers never give. */
typedef struct {
  tunebook_tensor declared;
  int item_bytes, shape, bytes, address, is_late, is_fixed;
} port;

/* A word of the pipeline's table that is an address: in the table, in the weights, or of code. */
typedef struct {
  enum { IN_TABLE, IN_WEIGHTS, OF_FUNCTION } kind;
  uint32_t word;
} relocation;

/* Of the draws of random numbers. Its word follows the table's. */
typedef struct {
  int address, is_seeded;
  int64_t seed;
} counter;

/* What serving/plan.py works out. `keys` are those of the sizes at which every layer is defined. */
typedef struct {
  const char *takes;
  size_t inputs, outputs, registers, words, relocation_count, key_count, counter_count, blocks;
  int room;
  const port *ports;
  const int64_t *frame, *table, *keys;
  const int32_t *sizing, *placing;
  const relocation *relocations;
  const counter *counters;
  const char *const *failures;
} phase;

/* As in serving/state.py. Its ports are -1 where it has none. A size that it `starts` with is a
 * number, or the complement of a register that holds an input's size. */
typedef struct {
  enum { GROWS, IS_UPDATED, IS_REPLACED, IS_KEPT } kind;
  int past, present, first_present, axis, rows;
  int64_t starts[TUNEBOOK_MAX_RANK];
} state;

/* A bit that says whether the CPU has something: see features.py. */
typedef struct {
  const char *name;
  unsigned leaf, subleaf, word, bit, saved_registers;
} feature;

/* The model for one CPU. A decoder may have a phase for its first call after the usual one. */
typedef struct {
  const char *target;
  size_t feature_count, phase_count, state_count;
  const feature *features;
  const phase *phases;
  const state *states;
  uint64_t weights_start, weights_bytes, checksum;
} program;

extern const program programs[]; /* The most demanding first */
extern const size_t program_count, most_outputs;
extern const uint64_t file_bytes;
extern void (*const functions[])(void);

#define RECENT 32

struct tunebook_model {
  const program *program;
  char *weights;
  int64_t *tables[2];
  pthread_mutex_t lock; /* Over the rest */
  struct scratch *idle;
  size_t needs[RECENT], calls;
};

/* From tape.ll, pipeline.ll and pool.ll */
int64_t run(const int32_t *tape, int64_t *frame);
int64_t steps(const int64_t *table, int64_t *frame, int64_t *times);
void reset(void);
extern int64_t limit;

/* machine.c */
int choose_program(const program **chosen);
void start_pool(void);

/* memory.c */
void *allocate(size_t bytes);
int reserve(tunebook_tensor *x, size_t bytes);
int take_scratch(tunebook_model *model, const phase *p, int64_t *frame, struct scratch **taken);
void give_back(tunebook_model *model, struct scratch *scratch, size_t need);
void free_scratch(struct scratch *first);

/* call.c */
int fail(int code, const char *format, ...) __attribute__((format(printf, 2, 3)));
int find_port(const phase *p, const char *name);
int bind_inputs(const program *whole, const phase *p, const tunebook_tensor *given, size_t count,
                tunebook_results *results, const tunebook_tensor **bound);
int work_out_sizes(const phase *p, const tunebook_tensor *const *inputs, int64_t room,
                   int64_t *frame);
int execute(tunebook_model *model, const phase *p, const tunebook_tensor *const *inputs,
            tunebook_tensor *const *outputs, int64_t *frame);
