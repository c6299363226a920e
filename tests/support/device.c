#include "tests/support/device.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static size_t whole_pages(size_t size)
{
    size_t page = getpagesize();
    return (size + page - 1) / page * page;
}

static void *copy_in(const void *host, size_t size)
{
    size_t page = getpagesize(), usable = whole_pages(size);
    char *start = mmap(NULL, page + usable + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    EXPECT(start != MAP_FAILED && mprotect(start + page, usable, PROT_READ | PROT_WRITE) == 0);
    return memcpy(start + page + usable - size, host, size);
}

static void copy_out(void *host, const void *memory, size_t size)
{
    memcpy(host, memory, size);
}

static void release(void *memory, size_t size)
{
    size_t page = getpagesize(), usable = whole_pages(size);
    munmap((char *)memory + size - usable - page, page + usable + page);
}

const struct device host_device = {SYNCBN_HOST, copy_in, copy_out, release};
