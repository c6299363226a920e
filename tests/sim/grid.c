/* A kernel's blocks. Each that has started is on a runner, which is a thread from a pool, and only
 * one of a kernel's runners goes at a time. A block holds its place on a multiprocessor until it
 * ends, against the kernels of all streams. */
#include "tests/sim/block.h"
#include "tests/sim/bus.h"
#include "tests/sim/device.h"
#include "tests/sim/stream.h"

#include <sched.h>
#include <semaphore.h>
#include <unistd.h>
#include <utlist.h>

enum { PLACES = 2, MOST_MULTIPROCESSORS = 256, NO_ROOM = -1 };
enum { USUAL_LATENESS = 2, RARE_LATENESS = 20 };

struct grid {
    const struct sim_kernel *kernel;
    const void *parameter;
    int device, multiprocessors;
    unsigned *order, started;
    struct runner *resident; /* a ring */
    struct sim_bus bus;
    sem_t ended;
};

struct runner {
    struct runner *prev, *next;
    sem_t goes;
    struct grid *grid;
    unsigned block;
    int multiprocessor;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct runner *idle;
static int taken[SIM_MAX_DEVICES][MOST_MULTIPROCESSORS];
static SIM_THREAD_LOCAL struct runner *self;

static void wait_for(sem_t *semaphore)
{
    while (sem_wait(semaphore) != 0)
        continue;
}

static int places_of(const struct grid *grid)
{
    return grid->kernel->fills_a_multiprocessor ? PLACES : 1;
}

/* Like a GPU, it spreads blocks over all multiprocessors before it doubles them up. */
static int take_place(const struct grid *grid)
{
    if (grid->started == grid->kernel->blocks)
        return NO_ROOM;
    int *own = taken[grid->device], emptiest = 0;
    pthread_mutex_lock(&lock);
    for (int i = 1; i < grid->multiprocessors; i++)
        emptiest = own[i] < own[emptiest] ? i : emptiest;
    bool fits = own[emptiest] + places_of(grid) <= PLACES;
    own[emptiest] += fits ? places_of(grid) : 0;
    pthread_mutex_unlock(&lock);
    return fits ? emptiest : NO_ROOM;
}

static void *be_a_runner(void *runner);

/* Returns the runner, which has yet to go, or NULL if no block can start. */
static struct runner *start_block(struct grid *grid)
{
    int multiprocessor = take_place(grid);
    if (multiprocessor == NO_ROOM)
        return NULL;
    pthread_mutex_lock(&lock);
    struct runner *runner = idle;
    if (runner)
        LL_DELETE(idle, runner);
    pthread_mutex_unlock(&lock);
    if (!runner) {
        pthread_t thread;
        runner = sim_allocate(sizeof *runner);
        sem_init(&runner->goes, 0, 0);
        SIM_REQUIRE(!pthread_create(&thread, NULL, be_a_runner, runner) && !pthread_detach(thread));
    }
    runner->grid = grid;
    runner->block = grid->order[grid->started++];
    runner->multiprocessor = multiprocessor;
    CDL_APPEND(grid->resident, runner);
    return runner;
}

static struct runner *await_room(struct grid *grid)
{
    struct runner *runner;
    while (!(runner = start_block(grid)))
        usleep(100);
    return runner;
}

static void take_turns(void)
{
    struct grid *grid = self->grid;
    struct runner *next = start_block(grid);
    if (!next) {
        next = self->next;
        /* Once a round, so that the worker can act on what has landed so far. On a busy machine
         * only a sleep lets it. */
        if (next == grid->resident) {
            sim_bus_tick(&grid->bus);
            if (grid->bus.count > 0 && grid->bus.lateness == RARE_LATENESS)
                usleep(200);
            else
                sched_yield();
        }
    }
    if (next != self) {
        sem_post(&next->goes);
        wait_for(&self->goes);
    }
}

/* From here on, another kernel may take this runner. */
static void end_block(struct grid *grid)
{
    CDL_DELETE(grid->resident, self);
    sim_bus_tick(&grid->bus);
    pthread_mutex_lock(&lock);
    taken[grid->device][self->multiprocessor] -= places_of(grid);
    LL_PREPEND(idle, self);
    pthread_mutex_unlock(&lock);

    bool has_more = grid->started < grid->kernel->blocks;
    struct runner *next = has_more && !grid->resident ? await_room(grid) : start_block(grid);
    next = next ? next : grid->resident;
    sem_post(next ? &next->goes : &grid->ended);
}

static void *be_a_runner(void *runner)
{
    for (self = runner;;) {
        wait_for(&self->goes);
        struct grid *grid = self->grid;
        sim_run_block(grid->kernel, grid->parameter, self->block, take_turns);
        end_block(grid);
    }
    return NULL;
}

void sim_run_kernel(const struct sim_kernel *kernel, const void *parameter)
{
    struct grid grid = {kernel,
                        parameter,
                        sim_context,
                        sim_count_free_multiprocessors(),
                        .order = sim_allocate(kernel->blocks * sizeof *grid.order),
                        .bus.lateness = sim_random_below(16) ? USUAL_LATENESS : RARE_LATENESS};
    SIM_REQUIRE(grid.multiprocessors > 0 && grid.multiprocessors <= MOST_MULTIPROCESSORS);
    sim_random_order(grid.order, kernel->blocks);
    sem_init(&grid.ended, 0, 0);
    sem_post(&await_room(&grid)->goes);
    wait_for(&grid.ended);
    sim_bus_flush(&grid.bus);
    sem_destroy(&grid.ended);
    free(grid.order);
}

void sim_store_relaxed(uint64_t *word, uint64_t value)
{
    sim_bus_send(&self->grid->bus, word, value);
}

void sim_land_stores(void)
{
    sim_bus_flush(&self->grid->bus);
}
