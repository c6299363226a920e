#include "tests/sim/block.h"

#include "proto/util/clock.h"

#include "tests/sim/device.h"

#include <err.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#else
#define __sanitizer_start_switch_fiber(...) ((void)0)
#define __sanitizer_finish_switch_fiber(...) ((void)0)
#endif

enum { STACK_BYTES = 256 * 1024 };

SIM_THREAD_LOCAL struct sim_index threadIdx, blockIdx, blockDim, gridDim;

struct context {
    void *registers[5];                     /* as __builtin_setjmp wants them */
    void (*enter)(struct context *context); /* the first time, and then jump_to */
    const void *stack;
    size_t stack_size;
};

/* A meeting of a block or a warp. Values alternate between two sets, since a thread that has passed
 * may come to the next meeting before the others have read theirs. */
struct meeting {
    unsigned arrived, generation;
    bool any[2];
    uint64_t values[2][SIM_WARP];
};

struct fiber {
    struct context context;
    bool done;
    const struct meeting *awaited;
    unsigned generation;
    const uint64_t *loaded_from; /* by its last relaxed load */
    uint64_t loaded[2];
};

/* One for each thread that runs blocks. */
struct processor {
    struct context scheduler;
    struct fiber fibers[SIM_MAX_THREADS];
    char *stacks;
    struct meeting block, warps[SIM_MAX_THREADS / SIM_WARP];
    const struct sim_kernel *kernel;
    const void *parameter;
    bool has_polled;
};

static SIM_THREAD_LOCAL struct processor *processor;

/* The compiler's own jumps cost a few instructions, where swapcontext makes a system call, as does
 * AddressSanitizer for each longjmp. */
__attribute__((no_sanitize_address)) static void jump_to(struct context *to)
{
    __builtin_longjmp(to->registers, 1);
}

__attribute__((no_sanitize_address)) static void switch_to(struct context *from, struct context *to)
{
    __attribute__((unused)) void *fake_stack = NULL;
    from->enter = jump_to;
    if (__builtin_setjmp(from->registers) == 0) {
        __sanitizer_start_switch_fiber(&fake_stack, to->stack, to->stack_size);
        to->enter(to);
    }
    __sanitizer_finish_switch_fiber(fake_stack, NULL, NULL);
}

static void give_way(void)
{
    switch_to(&processor->fibers[threadIdx.x].context, &processor->scheduler);
}

static void fiber_main(void)
{
    __sanitizer_finish_switch_fiber(NULL, &processor->scheduler.stack,
                                    &processor->scheduler.stack_size);
    for (;;) {
        give_way();
        processor->kernel->invoke(processor->kernel->function, processor->parameter);
        processor->fibers[threadIdx.x].done = true;
    }
}

__attribute__((no_sanitize_address)) static void enter_new_stack(struct context *context)
{
    ucontext_t start;
    getcontext(&start);
    start.uc_stack = (stack_t){.ss_sp = (void *)context->stack, .ss_size = context->stack_size};
    start.uc_link = NULL;
    makecontext(&start, fiber_main, 0);
    setcontext(&start);
}

static void start_fiber(unsigned thread)
{
    struct context *context = &processor->fibers[thread].context;
    *context = (struct context){.enter = enter_new_stack,
                                .stack = processor->stacks + (size_t)thread * STACK_BYTES,
                                .stack_size = STACK_BYTES};
    threadIdx.x = thread;
    switch_to(&processor->scheduler, context);
}

static void create_processor(void)
{
    processor = calloc(1, sizeof *processor);
    if (!processor)
        err(EXIT_FAILURE, "simulator");
    processor->stacks = mmap(NULL, (size_t)SIM_MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
    if (processor->stacks == MAP_FAILED)
        err(EXIT_FAILURE, "simulator");
    for (unsigned thread = 0; thread < SIM_MAX_THREADS; thread++)
        start_fiber(thread);
}

static void meet(struct meeting *meeting, unsigned members)
{
    struct fiber *self = &processor->fibers[threadIdx.x];
    self->awaited = meeting;
    self->generation = meeting->generation;
    if (++meeting->arrived == members) {
        meeting->arrived = 0;
        meeting->any[++meeting->generation & 1] = false;
    }
    give_way();
    self->awaited = NULL;
}

bool sim_barrier(bool vote)
{
    bool *any = &processor->block.any[processor->block.generation & 1];
    *any |= vote;
    meet(&processor->block, processor->kernel->threads);
    return *any;
}

uint64_t sim_shuffle(uint64_t value, unsigned from_lane)
{
    struct meeting *warp = &processor->warps[threadIdx.x / SIM_WARP];
    uint64_t *values = warp->values[warp->generation & 1];
    values[threadIdx.x % SIM_WARP] = value;
    meet(warp, SIM_WARP);
    return values[from_lane % SIM_WARP];
}

void sim_poll(void)
{
    processor->has_polled = true;
    give_way();
}

void sim_load_relaxed(const uint64_t *words, uint64_t values[2])
{
    sim_poll();
    struct fiber *self = &processor->fibers[threadIdx.x];
    for (int i = 0; i < 2; i++) {
        if (self->loaded_from != words || sim_random_below(8) > 0)
            self->loaded[i] = __atomic_load_n(&words[i], __ATOMIC_RELAXED);
        values[i] = self->loaded[i];
    }
    self->loaded_from = words;
}

unsigned sim_random_below(unsigned bound)
{
    static SIM_THREAD_LOCAL uint64_t state;
    state = (state ? state : sbn_now()) * 6364136223846793005U + 1442695040888963407U;
    return (unsigned)((state >> 32) * bound >> 32);
}

void sim_random_order(unsigned *order, unsigned count)
{
    for (unsigned i = 0; i < count; i++) {
        order[i] = i;
        unsigned other = sim_random_below(i + 1);
        order[i] = order[other];
        order[other] = i;
    }
}

/* Gives each thread that can go on a turn. Returns how many have ended. */
static unsigned run_round(const unsigned *order)
{
    const unsigned threads = processor->kernel->threads, start = sim_random_below(threads);
    unsigned moved = 0, ended = 0;
    for (unsigned turn = 0; turn < threads; turn++) {
        threadIdx.x = order[(start + turn) % threads];
        struct fiber *fiber = &processor->fibers[threadIdx.x];
        if (fiber->done || (fiber->awaited && fiber->awaited->generation == fiber->generation))
            continue;
        switch_to(&processor->scheduler, &fiber->context);
        ended += fiber->done;
        moved++;
    }
    if (!moved)
        errx(EXIT_FAILURE, "simulator: in block %u, threads wait for others that never come",
             blockIdx.x);
    return ended;
}

void sim_run_block(const struct sim_kernel *kernel, const void *parameter, unsigned block,
                   void (*after_polls)(void))
{
    if (!processor)
        create_processor();
    processor->kernel = kernel;
    processor->parameter = parameter;
    blockIdx.x = block;
    blockDim.x = kernel->threads;
    gridDim.x = kernel->blocks;
    unsigned order[SIM_MAX_THREADS] = {0};
    sim_random_order(order, kernel->threads);
    for (unsigned thread = 0; thread < kernel->threads; thread++) {
        processor->fibers[thread].done = false;
        processor->fibers[thread].loaded_from = NULL;
    }
    for (unsigned left = kernel->threads; left > 0;) {
        processor->has_polled = false;
        left -= run_round(order);
        if (processor->has_polled)
            after_polls();
    }
}
