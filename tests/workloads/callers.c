// A program whose call graph is known, and which spends its time in the C library.
// Its argument is the name of a job, which it runs for 400 ms of CPU time.
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

// The empty statement after a call keeps it from becoming a tail call.
#define FUNCTION __attribute__((noipa))
#define NO_TAIL_CALL asm("")

static char from[1 << 20], to[1 << 20];
static volatile size_t size = sizeof from, sink;

static long cpu_millis(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

FUNCTION void copy(void) {
    for (int turn = 0; turn < 10; turn++) memcpy(to, from, size);
}

FUNCTION void format(void) {
    for (int turn = 0; turn < 1000; turn++) snprintf(to, 100, "%d %s %f", turn, "text", turn * 0.1);
}

// Most of its time is in the PLT and in the smallest of functions.
FUNCTION void stubs(void) {
    for (int turn = 0; turn < 200000; turn++) sink = labs(turn) + llabs(turn) + abs(turn);
}

FUNCTION static int compare(const void *first, const void *second) {
    return memcmp(first, second, size >> 18);
}

FUNCTION void sort(void) {
    for (int at = 0; at < 20000; at++) to[at] = at * at / 7;
    qsort(to, 5000, 4, compare);
    NO_TAIL_CALL;
}

// The kernel stops copying a stack at a page that was never touched, and printf has large locals.
FUNCTION static int touch_stack(void) {
    volatile char bytes[32 << 10];
    for (size_t at = 0; at < sizeof bytes; at += 512) bytes[at] = 0;
    return bytes[0];
}

FUNCTION void repeat(void (*job)(void)) {
    touch_stack();
    for (long end = cpu_millis() + 400; cpu_millis() < end;) job();
}

FUNCTION static void handler(int signal) {
    repeat(signal ? format : copy);
    NO_TAIL_CALL;
}

FUNCTION static void *thread(void *unused) {
    repeat(format);
    return unused;
}

int main(int count, char **arguments) {
    const char *job = count > 1 ? arguments[1] : "";
    pthread_t id;
    if (!strcmp(job, "copy")) repeat(copy);
    if (!strcmp(job, "format")) repeat(format);
    if (!strcmp(job, "stubs")) repeat(stubs);
    if (!strcmp(job, "sort")) repeat(sort);
    if (!strcmp(job, "signal") && signal(SIGUSR1, handler) != SIG_ERR) raise(SIGUSR1);
    if (!strcmp(job, "thread") && !pthread_create(&id, NULL, thread, NULL)) pthread_join(id, NULL);
    return 0;
}
