// A workload with known counts. Its arguments are steps, done in order:
//
//   fire N          call sched_rr_get_interval N times, and print what this thread is according to /proc
//   storm N         the same, silently
//   noise N         the same, with arguments that do not compress
//   freeze TID      stop that one thread for as long as this process lives
//   burn MS         use that much CPU time in user code
//   nested MS       burn below a function with 8 KiB of locals, a recursion and a callback of the C library
//   signalled MS    burn in a signal handler
//   library MS      call small functions of the C library and the vDSO
//   jit NAME MS     burn in anonymous memory, always the same, and name that in /tmp/perf-PID.map
//   stall FILE      make every open of FILE hang while this process lives
//   filter NAME     load a slow BPF program as a socket's filter; `send MS` runs it for that long
//   alloc N         make the kernel call kmalloc N times or more
//   name COMM       rename this thread
//   join DIR        move this process to the cgroup at DIR
//   unshare KINDS   any of: n(et) u(ts) i(pc) p(id) m(ount) c(group) t(ime)
//   save KIND       open one of this thread's namespaces; `back` joins it again
//   cpu N           run on that CPU only
//   chroot DIR
//   map FILE        map all of it as code
//   sleep MS
//   pause           print "paused" and wait for a line, or the end of input
//   repeat N ( .. ) the steps in brackets, N times
//   fork ( .. )     in a child, waiting for it; `spawn` does not wait until the end
//   thread ( .. )   in a thread, waiting for it
//   exec            the rest of the steps, in a new image of this program
//   run PROGRAM ..  exec another program
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/bpf.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/fanotify.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#ifndef BURNER
#define BURNER burn_cycles
#endif

static const char *const KINDS[] = {"net", "uts", "ipc", "pid", "user", "mnt", "cgroup", "time"};
static int saved_namespace = -1;

static long must(long result, const char *what) {
    if (result < 0) {
        perror(what);
        _exit(1);
    }
    return result;
}

static long nanos(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000L + now.tv_nsec;
}

__attribute__((noipa)) void BURNER(void) {
    for (volatile int turn = 0; turn < 200000; turn++) {}
}

__attribute__((noipa)) static void burn(long millis) {
    long end = nanos(CLOCK_THREAD_CPUTIME_ID) + millis * 1000000;
    while (nanos(CLOCK_THREAD_CPUTIME_ID) < end) BURNER();
}

__attribute__((noipa)) static int compare(const void *millis, const void *other) {
    burn(*(const long *)millis);
    return millis < other;
}

__attribute__((noipa)) static int large_frame(long millis) {
    volatile char locals[8192];
    long pair[] = {millis, millis};
    // The kernel stops copying a stack at a page that was never touched.
    for (int at = 0; at < 8192; at += 512) locals[at] = 1;
    qsort(pair, 2, sizeof *pair, compare);
    return locals[millis % 8192];
}

__attribute__((noipa)) static int recurse(int depth, long millis) {
    volatile int result = depth ? recurse(depth - 1, millis) : large_frame(millis);
    return result;
}

static volatile long signalled_millis;

__attribute__((noipa)) static void handler(int signal) {
    burn(signalled_millis);
    signalled_millis = signal;
}

__attribute__((noipa)) static void library(long millis) {
    for (long end = nanos(CLOCK_THREAD_CPUTIME_ID) + millis * 1000000; nanos(CLOCK_THREAD_CPUTIME_ID) < end;) {
        for (int turn = 0; turn < 20000; turn++) time(NULL), sched_getcpu(), pthread_testcancel();
    }
}

extern const char __start_template[], __stop_template[];

__attribute__((section("template"), used, no_stack_protector)) static void spin(void) {
    for (volatile int turn = 0; turn < 200000; turn++) {}
}

__attribute__((noipa)) static void jit(const char *name, long millis) {
    static char *code;
    char path[64];
    long size = __stop_template - __start_template;
    if (!code) code = (char *)must((long)mmap(NULL, 4096, 7, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), "mmap");
    memcpy(code, __start_template, size);
    __builtin___clear_cache(code, code + size);
    snprintf(path, sizeof path, "/tmp/perf-%d.map", getpid());
    int map = open(path, O_RDWR | O_CREAT | O_APPEND, 0644);
    dprintf(map, "%lx %lx %s\n", (long)code, size, name);
    close(map);
    for (long end = nanos(CLOCK_THREAD_CPUTIME_ID) + millis * 1000000; nanos(CLOCK_THREAD_CPUTIME_ID) < end;) {
        ((void (*)(void))code)();
    }
}

static int filtered[2];

static void filter(const char *name) {
    static struct bpf_insn code[1500];
    for (int at = 0; at < 1498; at++) code[at] = (struct bpf_insn){.code = BPF_LDX | BPF_MEM | BPF_W, .src_reg = 1};
    code[1498].code = BPF_ALU64 | BPF_MOV | BPF_K;
    code[1499].code = BPF_JMP | BPF_EXIT;
    union bpf_attr load = {.prog_type = BPF_PROG_TYPE_SOCKET_FILTER, .insn_cnt = 1500, .insns = (long)code, .license = (long)"MIT"};
    strncpy(load.prog_name, name, sizeof load.prog_name - 1);
    int program = must(syscall(SYS_bpf, BPF_PROG_LOAD, &load, sizeof load), "bpf");
    must(socketpair(AF_UNIX, SOCK_DGRAM, 0, filtered), "socketpair");
    must(setsockopt(filtered[1], SOL_SOCKET, SO_ATTACH_BPF, &program, sizeof program), "setsockopt");
}

static void send_filtered(long millis) {
    for (long end = nanos(CLOCK_THREAD_CPUTIME_ID) + millis * 1000000; nanos(CLOCK_THREAD_CPUTIME_ID) < end;) {
        must(write(filtered[0], "", 1), "write");
    }
}

__attribute__((noipa)) static void storm(long count) {
    for (long hit = 0; hit < count; hit++) syscall(SYS_sched_rr_get_interval, -1402, NULL);
}

static void fire(long count) {
    char comm[17] = "", path[64];
    long from = nanos(CLOCK_REALTIME);
    storm(count);
    prctl(PR_GET_NAME, comm);
    printf("{\"samples\":%ld,\"comm\":\"%s\",\"from\":%ld,\"to\":%ld", count, comm, from, nanos(CLOCK_REALTIME));
    for (int kind = 0; kind < 8; kind++) {
        struct stat status;
        snprintf(path, sizeof path, "/proc/thread-self/ns/%s", KINDS[kind]);
        if (stat(path, &status) == 0) printf(",\"%sns\":\"%lu\"", KINDS[kind], (unsigned long)status.st_ino);
    }
    puts("}");
    fflush(stdout);
}

static void leave_namespaces(const char *kinds) {
    static const char letters[] = "nuipmct";
    static const int flags[] = {CLONE_NEWNET, CLONE_NEWUTS, CLONE_NEWIPC, CLONE_NEWPID, CLONE_NEWNS, CLONE_NEWCGROUP, 0x80};
    int all = 0;
    for (; *kinds; kinds++) all |= flags[strchr(letters, *kinds) - letters];
    must(unshare(all), "unshare");
}

// The step after the bracket that closes the one at `open`.
static char **after_block(char **open) {
    for (int depth = 0;; open++) {
        depth += !strcmp(*open, "(") - !strcmp(*open, ")");
        if (depth == 0) return open + 1;
    }
}

static void *run(void *steps) {
    char path[4200];
    for (char **at = steps; *at && strcmp(*at, ")");) {
        const char *step = *at++;
#define IS(name) !strcmp(step, name)
        if (IS("fire")) fire(atol(*at++));
        else if (IS("storm")) storm(atol(*at++));
        else if (IS("burn")) burn(atol(*at++));
        else if (IS("nested")) recurse(5, atol(*at++));
        else if (IS("library")) library(atol(*at++));
        else if (IS("jit")) jit(at[0], atol(at[1])), at += 2;
        else if (IS("signalled")) signalled_millis = atol(*at++), signal(SIGUSR1, handler), raise(SIGUSR1);
        else if (IS("stall")) must(fanotify_mark(fanotify_init(FAN_CLASS_CONTENT, O_RDONLY), FAN_MARK_ADD, FAN_OPEN_PERM, AT_FDCWD, *at++), step);
        else if (IS("filter")) filter(*at++);
        else if (IS("send")) send_filtered(atol(*at++));
        else if (IS("noise")) for (long left = atol(*at++); left > 0; left--) syscall(SYS_sched_rr_get_interval, -1 - random(), random() << 32 | random());
        else if (IS("freeze")) must(ptrace(PTRACE_SEIZE, atoi(*at), 0, 0), step), must(ptrace(PTRACE_INTERRUPT, atoi(*at++), 0, 0), step);
        else if (IS("name")) prctl(PR_SET_NAME, *at++);
        else if (IS("unshare")) leave_namespaces(*at++);
        else if (IS("sleep")) usleep(atol(*at++) * 1000);
        else if (IS("back")) must(setns(saved_namespace, 0), step);
        else if (IS("chroot")) must(chroot(*at++) | chdir("/"), step);
        else if (IS("run")) must(execvp(*at, at), step);
        else if (IS("alloc")) {
            for (long left = atol(*at++); left > 0; left--) {
                int ends[2];
                must(pipe(ends), step);
                close(ends[0]);
                close(ends[1]);
            }
        } else if (IS("join")) {
            snprintf(path, sizeof path, "%s/cgroup.procs", *at++);
            int procs = must(open(path, O_WRONLY), path);
            must(write(procs, "0", 1), path);
            close(procs);
        } else if (IS("save")) {
            snprintf(path, sizeof path, "/proc/thread-self/ns/%s", *at++);
            saved_namespace = must(open(path, O_RDONLY), path);
        } else if (IS("cpu")) {
            cpu_set_t cpus;
            CPU_ZERO(&cpus);
            CPU_SET(atoi(*at), &cpus);
            must(sched_setaffinity(0, sizeof cpus, &cpus), *at++);
        } else if (IS("map")) {
            int file = must(open(*at++, O_RDONLY), step);
            must((long)mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0), step);
            close(file);
        } else if (IS("pause")) {
            puts("paused");
            fflush(stdout);
            for (char byte = 0; byte != '\n' && read(0, &byte, 1) == 1;) {}
        } else if (IS("repeat")) {
            for (long left = atol(*at++); left > 0; left--) run(at + 1);
            at = after_block(at);
        } else if (IS("fork") || IS("spawn")) {
            int status = 0, child = must(fork(), step);
            if (child == 0) {
                run(at + 1);
                while (wait(NULL) > 0) {}
                _exit(0);
            }
            if (IS("fork") && (waitpid(child, &status, 0) < 0 || status != 0)) _exit(1);
            at = after_block(at);
        } else if (IS("thread")) {
            pthread_t thread;
            must(-pthread_create(&thread, NULL, run, at + 1), step);
            pthread_join(thread, NULL);
            at = after_block(at);
        } else if (IS("exec")) {
            must(execv("/proc/self/exe", at - 1), step);
        } else {
            fprintf(stderr, "unknown step %s\n", step);
            _exit(2);
        }
    }
    return NULL;
}

int main(int count, char **arguments) {
    int status, failed = count < 2;
    run(arguments + 1);
    while (wait(&status) > 0) failed |= status != 0;
    return failed;
}
