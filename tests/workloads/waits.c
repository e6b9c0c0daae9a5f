// A workload that waits in known ways. Its arguments are phases, which it takes in order: each is
// a name, its length in seconds, and a number.
//
//   spin S _       use the CPU
//   serve S US     work for US microseconds, sleep for twice as long, and so on
//   trickle S US   work for up to US microseconds once a second
//   nap S US       sleep for two fifths of the time, US at once: in `nap_often` three times in four,
//                  and else in `nap_rarely`
//   share S N      N threads work, and rarely take one mutex, in `checkout`
//   contend S N    the same threads hold that mutex for most of their time
//   receive S US   wait in `await_reply` for a child that answers after US microseconds
//   pingpong S US  pass a byte to and from a child, and work for US microseconds in between
//   fsync S KIB    write that much to ./journal and sync it, in `commit`, again and again
//   reread S MIB   write ./index of that size, and read its pages at random, in `look_up`
//   grow _ MIB     touch that much memory, in `fill_cache`
//   idle S N       N threads wait for a condition that never comes
//
// At its end it prints its main thread's own account of its time, as JSON.
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define NOINLINE __attribute__((noipa))

static double end, often_seconds, rarely_seconds;
static long rounds;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t never = PTHREAD_COND_INITIALIZER;

static long check(long result, const char *what) {
    if (result < 0) perror(what), exit(1);
    return result;
}

static double seconds_on(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static double now(void) { return seconds_on(CLOCK_MONOTONIC); }

static double run_delay(void) {
    double on_cpu = 0, delay = 0;
    FILE *file = fopen("/proc/thread-self/schedstat", "r");
    if (file && fscanf(file, "%lf %lf", &on_cpu, &delay) != 2) exit(1);
    if (file) fclose(file);
    return delay / 1e9;
}

NOINLINE static void crunch(long us) {
    double until = seconds_on(CLOCK_THREAD_CPUTIME_ID) + us / 1e6;
    while (seconds_on(CLOCK_THREAD_CPUTIME_ID) < until)
        for (volatile int i = 0; i < (us < 1000 ? 2000 : 100000); i++) {}
}

NOINLINE static void nap_often(long us) {
    double began = now();
    usleep(us);
    often_seconds += now() - began;
}

NOINLINE static void nap_rarely(long us) {
    double began = now();
    usleep(us);
    rarely_seconds += now() - began;
}

NOINLINE static void checkout(long hold_us) {
    pthread_mutex_lock(&mutex);
    if (hold_us) usleep(hold_us);
    pthread_mutex_unlock(&mutex);
    rounds++;
}

static void *shop(void *hold_us) {
    while (now() < end) crunch(100), checkout((long)hold_us), usleep(3000);
    return NULL;
}

static void *await_work(void *unused) {
    pthread_mutex_lock(&mutex);
    for (;;) pthread_cond_wait(&never, &mutex);
    return unused;
}

static void run_shop(long count, long hold_us) {
    pthread_t threads[count];
    for (long i = 1; i < count; i++) pthread_create(&threads[i], NULL, shop, (void *)hold_us);
    shop((void *)hold_us);
    for (long i = 1; i < count; i++) pthread_join(threads[i], NULL);
}

NOINLINE static void await_reply(int socket) {
    char byte = 0;
    check(write(socket, &byte, 1), "write");
    check(read(socket, &byte, 1), "read");
    rounds++;
}

static void converse(long delay_us, long work_us) {
    int pair[2];
    check(socketpair(AF_UNIX, SOCK_STREAM, 0, pair), "socketpair");
    if (check(fork(), "fork") == 0) {
        close(pair[0]);
        for (char byte; read(pair[1], &byte, 1) == 1; check(write(pair[1], &byte, 1), "write"))
            if (delay_us) usleep(delay_us);
        _exit(0);
    }
    while (now() < end) {
        await_reply(pair[0]);
        if (work_us) crunch(work_us);
    }
    close(pair[0]);
    wait(NULL);
}

NOINLINE static void commit(int file, const char *bytes, long size) {
    check(pwrite(file, bytes, size, rounds++ % 16 * size), "write");
    check(fsync(file), "fsync");
}

NOINLINE static void look_up(const volatile char *index, long size) {
    for (int i = 0; i < 100; i++) rounds += index[random() % size];
}

static void reread(long mib) {
    static char block[1 << 20];
    int file = check(open("index", O_RDWR | O_CREAT | O_TRUNC, 0600), "index");
    for (long i = 0; i < mib; i++) check(write(file, block, sizeof block), "write"), fdatasync(file);
    char *index = mmap(NULL, mib << 20, PROT_READ, MAP_SHARED, file, 0);
    madvise(index, mib << 20, MADV_RANDOM);
    while (now() < end) look_up(index, mib << 20);
}

NOINLINE static void fill_cache(long mib) {
    volatile char *cache = malloc(mib << 20);
    for (long offset = 0; offset < mib << 20; offset += 4096) cache[offset] = 1;
}

static void run_phase(const char *name, long number) {
#define IS(word) !strcmp(name, word)
    if (IS("spin")) {
        while (now() < end) crunch(10000);
    } else if (IS("serve")) {
        while (now() < end) crunch(number), usleep(2 * number);
    } else if (IS("trickle")) {
        for (srandom(getpid()); now() < end; sleep(1)) crunch(random() % number);
    } else if (IS("nap")) {
        while (now() < end) (rounds++ % 4 ? nap_often : nap_rarely)(number), crunch(number * 3 / 2);
    } else if (IS("share") || IS("contend")) {
        run_shop(number, IS("share") ? 0 : 2000);
    } else if (IS("receive") || IS("pingpong")) {
        converse(IS("receive") ? number : 0, IS("receive") ? 1000 : number);
    } else if (IS("fsync")) {
        int file = check(open("journal", O_WRONLY | O_CREAT, 0600), "journal");
        for (char *bytes = calloc(number, 1024); now() < end;) commit(file, bytes, number << 10);
    } else if (IS("reread")) {
        reread(number);
    } else if (IS("grow")) {
        fill_cache(number);
    } else if (IS("idle")) {
        pthread_attr_t small;
        pthread_attr_init(&small);
        pthread_attr_setstacksize(&small, 64 << 10);
        for (pthread_t thread; number > 0; number--) pthread_create(&thread, &small, await_work, NULL);
        while (now() < end) sleep(1 + (unsigned)(end - now()));
    } else {
        fprintf(stderr, "unknown phase %s\n", name), exit(2);
    }
}

int main(int count, char **words) {
    double began = now(), first_delay = run_delay();
    double first_cpu = seconds_on(CLOCK_THREAD_CPUTIME_ID);
    for (int i = 1; i + 2 < count; i += 3) {
        end = now() + atof(words[i + 1]);
        run_phase(words[i], atol(words[i + 2]));
    }
    printf("{\"tid\": %d, \"seconds\": %f, \"cpu\": %f, \"runnable\": %f, \"nap_often\": %f, "
           "\"nap_rarely\": %f, \"rounds\": %ld}\n",
           getpid(), now() - began, seconds_on(CLOCK_THREAD_CPUTIME_ID) - first_cpu,
           run_delay() - first_delay, often_seconds, rarely_seconds, rounds);
    return 0;
}
