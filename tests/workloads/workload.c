// A workload with known counts. Its arguments are steps, which it takes in order.
//
// Hits of the marker tracepoint, which is the system call sched_rr_get_interval:
//   emit N          hit it N times
//   emit_logged N   the same, and print this thread's comm, namespaces and Unix times as JSON
//   emit_random N   hit it N times with random arguments, so that the samples do not compress
//
// Use of CPU time:
//   burn MS         use that much CPU time in user code
//   nested MS       burn below a recursion, 8 KiB of locals and a callback of the C library
//   signalled MS    burn in a signal handler
//   secret TEXT MS  burn below a function that has TEXT in its locals
//   library MS      call small functions of the C library and the vDSO
//   jit NAME MS     burn in anonymous memory, always the same, and name it in /tmp/perf-PID.map
//   filter NAME     load a slow BPF program as a socket's filter
//   send MS         run that program for that long
//   alloc N         make the kernel call kmalloc N times or more
//
// Changes to this task:
//   name COMM       rename this thread
//   join DIR        move this process to the cgroup at DIR
//   unshare KINDS   any of: n(et) u(ts) i(pc) p(id) m(ount) c(group) t(ime)
//   save KIND       open one of this thread's namespaces
//   back            join that namespace again
//   cpu N           run on that CPU only
//   chroot DIR      change the root directory
//   map FILE        map all of FILE as code
//
// Faults, which last for as long as this process lives:
//   freeze TID      stop that one thread
//   stall FILE      make every open of FILE hang
//
// Control:
//   sleep MS        do nothing for that long
//   pause           print "paused", and wait for a line or the end of input
//   repeat N ( .. ) take the steps in brackets N times
//   fork ( .. )     take them in a child, and wait for it
//   spawn ( .. )    take them in a child, and wait for it only after the last step
//   thread ( .. )   take them in a thread, and wait for it
//   exec            take the remaining steps in a new image of this program
//   run PROGRAM ..  exec another program
//
// Tests expect the functions that are marked `noipa` in stacks, by name.
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/bpf.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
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

// The name of the function in which `burn` spends its time. Tests tell binaries apart by it.
#ifndef BURNER
#define BURNER burn_cycles
#endif

#ifndef CLONE_NEWTIME
#define CLONE_NEWTIME 0x80
#endif

// The marker system call gets this pid, which no process has, so it fails at once.
#define MARKER_PID -1402
#define PATH_BYTES 4200

static int saved_namespace = -1;
static int filtered_sockets[2];
static volatile long signalled_millis;

// Returns `result`, or exits with a message about `what` if it is negative.
static long check(long result, const char *what) {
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

// Returns the CPU time that this thread has used, in nanoseconds.
static long cpu_nanos(void) {
    return nanos(CLOCK_THREAD_CPUTIME_ID);
}

__attribute__((noipa)) static void emit(long count) {
    for (long hit = 0; hit < count; hit++) syscall(SYS_sched_rr_get_interval, MARKER_PID, NULL);
}

static void emit_random(long count) {
    for (long hit = 0; hit < count; hit++) {
        syscall(SYS_sched_rr_get_interval, -1 - random(), random() << 32 | random());
    }
}

static void emit_logged(long count) {
    static const char *const kinds[] = {"net", "uts", "ipc", "pid",
                                        "user", "mnt", "cgroup", "time"};
    char comm[17] = "";
    long from = nanos(CLOCK_REALTIME);
    emit(count);
    prctl(PR_GET_NAME, comm);
    long to = nanos(CLOCK_REALTIME);
    printf("{\"samples\":%ld,\"comm\":\"%s\",\"from\":%ld,\"to\":%ld", count, comm, from, to);
    for (size_t kind = 0; kind < sizeof kinds / sizeof *kinds; kind++) {
        char path[64];
        struct stat status;
        snprintf(path, sizeof path, "/proc/thread-self/ns/%s", kinds[kind]);
        if (stat(path, &status) == 0) {
            printf(",\"%sns\":\"%lu\"", kinds[kind], (unsigned long)status.st_ino);
        }
    }
    puts("}");
    fflush(stdout);
}

__attribute__((noipa)) void BURNER(void) {
    for (volatile int turn = 0; turn < 200000; turn++) {}
}

__attribute__((noipa)) static void burn(long millis) {
    long end = cpu_nanos() + millis * 1000000;
    while (cpu_nanos() < end) BURNER();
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

__attribute__((noipa)) static void handler(int signal) {
    burn(signalled_millis);
    // This keeps the call above from becoming a tail call.
    signalled_millis = signal;
}

__attribute__((noipa)) static int hold_secret(const char *text, long millis) {
    volatile char secret[64] = "";
    for (size_t at = 0; text[at] && at < sizeof secret; at++) secret[at] = text[at];
    burn(millis);
    return secret[0];
}

__attribute__((noipa)) static void library(long millis) {
    long end = cpu_nanos() + millis * 1000000;
    while (cpu_nanos() < end) {
        for (int turn = 0; turn < 20000; turn++) {
            time(NULL);
            sched_getcpu();
            pthread_testcancel();
        }
    }
}

// The machine code that `jit` copies. The linker defines the bounds of its section.
extern const char __start_template[], __stop_template[];

__attribute__((section("template"), used, no_stack_protector)) static void spin(void) {
    for (volatile int turn = 0; turn < 200000; turn++) {}
}

__attribute__((noipa)) static void jit(const char *name, long millis) {
    static char *code;
    long size = __stop_template - __start_template;
    if (!code) {
        int protection = PROT_READ | PROT_WRITE | PROT_EXEC;
        code = mmap(NULL, 4096, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        check((long)code, "mmap");
    }
    memcpy(code, __start_template, size);
    __builtin___clear_cache(code, code + size);

    char path[64];
    snprintf(path, sizeof path, "/tmp/perf-%d.map", getpid());
    int map = open(path, O_RDWR | O_CREAT | O_APPEND, 0644);
    dprintf(map, "%lx %lx %s\n", (long)code, size, name);
    close(map);

    long end = cpu_nanos() + millis * 1000000;
    while (cpu_nanos() < end) ((void (*)(void))code)();
}

static void load_filter(const char *name) {
    enum { LENGTH = 1500 };
    static struct bpf_insn code[LENGTH];
    for (int at = 0; at < LENGTH - 2; at++) {
        code[at] = (struct bpf_insn){.code = BPF_LDX | BPF_MEM | BPF_W, .src_reg = 1};
    }
    code[LENGTH - 2].code = BPF_ALU64 | BPF_MOV | BPF_K;
    code[LENGTH - 1].code = BPF_JMP | BPF_EXIT;
    union bpf_attr load = {
        .prog_type = BPF_PROG_TYPE_SOCKET_FILTER,
        .insn_cnt = LENGTH,
        .insns = (long)code,
        .license = (long)"MIT",
    };
    strncpy(load.prog_name, name, sizeof load.prog_name - 1);
    int program = check(syscall(SYS_bpf, BPF_PROG_LOAD, &load, sizeof load), "bpf");
    check(socketpair(AF_UNIX, SOCK_DGRAM, 0, filtered_sockets), "socketpair");
    check(setsockopt(filtered_sockets[1], SOL_SOCKET, SO_ATTACH_BPF, &program, sizeof program),
          "setsockopt");
}

static void send_filtered(long millis) {
    long end = cpu_nanos() + millis * 1000000;
    while (cpu_nanos() < end) check(write(filtered_sockets[0], "", 1), "write");
}

static void open_pipes(long count) {
    for (long done = 0; done < count; done++) {
        int ends[2];
        check(pipe(ends), "pipe");
        close(ends[0]);
        close(ends[1]);
    }
}

static void join_cgroup(const char *dir) {
    char path[PATH_BYTES];
    snprintf(path, sizeof path, "%s/cgroup.procs", dir);
    int procs = check(open(path, O_WRONLY), path);
    check(write(procs, "0", 1), path);
    close(procs);
}

static void unshare_namespaces(const char *kinds) {
    static const char letters[] = "nuipmct";
    static const int flags[] = {CLONE_NEWNET, CLONE_NEWUTS, CLONE_NEWIPC, CLONE_NEWPID,
                                CLONE_NEWNS, CLONE_NEWCGROUP, CLONE_NEWTIME};
    int all = 0;
    for (; *kinds; kinds++) all |= flags[strchr(letters, *kinds) - letters];
    check(unshare(all), "unshare");
}

static void save_namespace(const char *kind) {
    char path[PATH_BYTES];
    snprintf(path, sizeof path, "/proc/thread-self/ns/%s", kind);
    saved_namespace = check(open(path, O_RDONLY), path);
}

static void pin_to_cpu(int cpu) {
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(cpu, &cpus);
    check(sched_setaffinity(0, sizeof cpus, &cpus), "sched_setaffinity");
}

static void map_as_code(const char *path) {
    int file = check(open(path, O_RDONLY), path);
    off_t size = lseek(file, 0, SEEK_END);
    check((long)mmap(NULL, size, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0), "mmap");
    close(file);
}

static void freeze_thread(pid_t tid) {
    check(ptrace(PTRACE_SEIZE, tid, 0, 0), "ptrace");
    check(ptrace(PTRACE_INTERRUPT, tid, 0, 0), "ptrace");
}

// Each open of `path` waits for this process's permission, which never comes.
static void stall_opens(const char *path) {
    int group = fanotify_init(FAN_CLASS_CONTENT, O_RDONLY);
    check(fanotify_mark(group, FAN_MARK_ADD, FAN_OPEN_PERM, AT_FDCWD, path), path);
}

static void wait_for_line(void) {
    puts("paused");
    fflush(stdout);
    char byte = 0;
    while (byte != '\n' && read(0, &byte, 1) == 1) {}
}

// Returns the step after the bracket that closes the one at `open`.
static char **after_block(char **open) {
    for (int depth = 0;; open++) {
        if (!strcmp(*open, "(")) depth++;
        if (!strcmp(*open, ")")) depth--;
        if (depth == 0) return open + 1;
    }
}

// Takes the steps in the list `steps`, up to its end or a closing bracket.
static void *run(void *steps) {
    char **next = steps;
    while (*next && strcmp(*next, ")")) {
        const char *step = *next++;
#define IS(name) !strcmp(step, name)
        if (IS("emit")) emit(atol(*next++));
        else if (IS("emit_logged")) emit_logged(atol(*next++));
        else if (IS("emit_random")) emit_random(atol(*next++));
        else if (IS("burn")) burn(atol(*next++));
        else if (IS("nested")) recurse(5, atol(*next++));
        else if (IS("library")) library(atol(*next++));
        else if (IS("filter")) load_filter(*next++);
        else if (IS("send")) send_filtered(atol(*next++));
        else if (IS("alloc")) open_pipes(atol(*next++));
        else if (IS("name")) prctl(PR_SET_NAME, *next++);
        else if (IS("join")) join_cgroup(*next++);
        else if (IS("unshare")) unshare_namespaces(*next++);
        else if (IS("save")) save_namespace(*next++);
        else if (IS("back")) check(setns(saved_namespace, 0), step);
        else if (IS("cpu")) pin_to_cpu(atoi(*next++));
        else if (IS("map")) map_as_code(*next++);
        else if (IS("freeze")) freeze_thread(atoi(*next++));
        else if (IS("stall")) stall_opens(*next++);
        else if (IS("sleep")) usleep(atol(*next++) * 1000);
        else if (IS("pause")) wait_for_line();
        else if (IS("run")) check(execvp(*next, next), step);
        // The word "exec" becomes the new image's argv[0].
        else if (IS("exec")) check(execv("/proc/self/exe", next - 1), step);
        else if (IS("signalled")) {
            signalled_millis = atol(*next++);
            signal(SIGUSR1, handler);
            raise(SIGUSR1);
        } else if (IS("secret")) {
            hold_secret(next[0], atol(next[1]));
            next += 2;
        } else if (IS("jit")) {
            jit(next[0], atol(next[1]));
            next += 2;
        } else if (IS("chroot")) {
            check(chroot(*next++), step);
            check(chdir("/"), step);
        } else if (IS("repeat")) {
            for (long left = atol(*next++); left > 0; left--) run(next + 1);
            next = after_block(next);
        } else if (IS("fork") || IS("spawn")) {
            int status = 0;
            pid_t child = check(fork(), step);
            if (child == 0) {
                run(next + 1);
                while (wait(NULL) > 0) {}
                _exit(0);
            }
            if (IS("fork") && (waitpid(child, &status, 0) < 0 || status != 0)) _exit(1);
            next = after_block(next);
        } else if (IS("thread")) {
            pthread_t thread;
            check(-pthread_create(&thread, NULL, run, next + 1), step);
            pthread_join(thread, NULL);
            next = after_block(next);
        } else {
            fprintf(stderr, "unknown step %s\n", step);
            _exit(2);
        }
    }
    return NULL;
}

int main(int count, char **arguments) {
    bool failed = count < 2;
    run(arguments + 1);
    int status;
    while (wait(&status) > 0) failed |= status != 0;
    return failed;
}
