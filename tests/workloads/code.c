// A workload whose code changes, and whose every sample says which code made it.
//
// Each piece of code has an id. It hits the marker tracepoint with that id as the argument `pid`,
// from a function that is called own_ID. So a sample with any other name has a wrong one.
//
// With -DID=N this is a program. With -DLIBRARY as well, it is only the function. The program's
// arguments are steps. Code is mapped into slots, whose addresses are the same in every process.
//
//   self                 call the program's own function
//   call SLOT            call what is in a slot
//   load SLOT PATH       map a library into a slot, in place of what was there
//   allocate SLOT        map anonymous memory there
//   unload SLOT          unmap it
//   move FROM TO         move anonymous code to another slot, with mremap
//   compile SLOT ID      put code in an anonymous slot, and append its line to the perf map
//   hide SLOT ID         the same without a line
//   dump                 write the perf map anew, with the current lines only
//   jitdump              create a jitdump, and map it
//   log SLOT             buffer a record of the code in a slot for the jitdump
//   flush, spill         write what is buffered, or only its first bytes
//   patch FROM TO        write one file over another, which keeps its inode and is not cut
//   overwrite FROM TO    the same, as cp does it
//   recreate FROM TO     delete TO, and make it anew
//   rename FROM TO       copy FROM, and move the copy over TO
//   stop, continue       send SIGSTOP or SIGCONT to the process $RECORDER
//   flood N              make N sideband records
//   sleep MS             do nothing for that long
//   pause                print "paused", and wait for a line or the end of input
//   fork .. exit         take the steps between these in a child, and wait for it
//   exec PROGRAM         take the remaining steps in another build of this program
#define _GNU_SOURCE
#include <sys/syscall.h>

#define JOIN(prefix, id) prefix##id
#define OWN(id) JOIN(own_, id)
#define HITS_PER_CALL 3

// Hits the marker tracepoint with `id`, or with ID if that is 0. It refers to nothing outside
// itself, so it can be copied.
__attribute__((section("template"), noipa, no_stack_protector)) void OWN(ID)(long id) {
    for (int hit = 0; hit < HITS_PER_CALL; hit++) {
#ifdef __x86_64__
        long number = SYS_sched_rr_get_interval;
        asm volatile("syscall" : "+a"(number) : "D"(id ? id : ID), "S"(0) : "rcx", "r11");
#else
        register long first asm("x0") = id ? id : ID, second asm("x1") = 0;
        register long number asm("x8") = SYS_sched_rr_get_interval;
        asm volatile("svc 0" : "+r"(first) : "r"(second), "r"(number));
#endif
    }
}

#ifndef LIBRARY
#include <elf.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define SLOT_COUNT 8
#define SLOT_BYTES 0x20000
#define FIRST_SLOT 0x4000000000

extern const char __start_template[], __stop_template[];

// The id of the anonymous code in each slot, or 0 for a library.
static long compiled_ids[SLOT_COUNT];
// Where a library has its function. Anonymous code goes there too, so that addresses collide.
static long entry_offset;

static int jitdump;
static char jitdump_buffer[4096];
static long jitdump_buffered;

static long check(long result, const char *what) {
    if (result < 0) {
        perror(what);
        _exit(1);
    }
    return result;
}

static char *address_of(int slot) {
    return (char *)FIRST_SLOT + slot * SLOT_BYTES;
}

static void map_slot(int slot, int protection, int flags, int file) {
    flags |= MAP_PRIVATE | MAP_FIXED;
    check((long)mmap(address_of(slot), SLOT_BYTES, protection, flags, file, 0), "mmap");
    compiled_ids[slot] = 0;
}

static void load(int slot, const char *path) {
    int file = check(open(path, O_RDONLY), path);
    map_slot(slot, PROT_READ | PROT_EXEC, 0, file);
    close(file);
}

static void write_lines(int first_slot, int last_slot, int flag) {
    char path[64];
    snprintf(path, sizeof path, "/tmp/perf-%d.map", getpid());
    int map = check(open(path, O_WRONLY | O_CREAT | flag, 0644), path);
    for (int slot = first_slot; slot <= last_slot; slot++) {
        if (compiled_ids[slot]) {
            dprintf(map, "%lx %lx own_%ld\n", (long)address_of(slot) + entry_offset,
                    __stop_template - __start_template, compiled_ids[slot]);
        }
    }
    close(map);
}

static void put_code(int slot, long id) {
    char *code = address_of(slot) + entry_offset;
    long size = __stop_template - __start_template;
    memcpy(code, __start_template, size);
    __builtin___clear_cache(code, code + size);
    compiled_ids[slot] = id;
}

static void open_jitdump(void) {
    char path[64];
    snprintf(path, sizeof path, "/jit-%d.dump", getpid());
    jitdump = check(open(path, O_RDWR | O_CREAT | O_TRUNC, 0644), path);
    unsigned header[10] = {0x4a695444, 1, sizeof header, 0, 0, getpid()};
    check(write(jitdump, header, sizeof header), path);
    check((long)mmap(0, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, jitdump, 0), path);
}

static void log_code(int slot) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    long address = (long)address_of(slot) + entry_offset;
    struct {
        int kind, size;
        long time;
        int pid, tid;
        long vma, address, code_size, index;
        char name[16];
    } record = {0, sizeof record, now.tv_sec * 1000000000 + now.tv_nsec, getpid(), getpid(),
                address, address, __stop_template - __start_template, compiled_ids[slot], ""};
    snprintf(record.name, sizeof record.name, "own_%ld", compiled_ids[slot]);
    memcpy(jitdump_buffer + jitdump_buffered, &record, sizeof record);
    jitdump_buffered += sizeof record;
}

static void write_jitdump(long size) {
    check(write(jitdump, jitdump_buffer, size), "jitdump");
    jitdump_buffered -= size;
    memmove(jitdump_buffer, jitdump_buffer + size, jitdump_buffered);
}

static void move_code(int from, int to) {
    int flags = MREMAP_MAYMOVE | MREMAP_FIXED;
    check((long)mremap(address_of(from), SLOT_BYTES, SLOT_BYTES, flags, address_of(to)), "mremap");
    compiled_ids[to] = compiled_ids[from];
}

static void copy_file(const char *from, const char *to, int flag) {
    static char bytes[SLOT_BYTES];
    int source = check(open(from, O_RDONLY), from);
    int target = check(open(to, O_WRONLY | O_CREAT | flag, 0755), to);
    check(write(target, bytes, check(read(source, bytes, sizeof bytes), from)), to);
    close(source);
    close(target);
}

static void wait_for_line(void) {
    puts("paused");
    fflush(stdout);
    char byte = 0;
    while (byte != '\n' && read(0, &byte, 1) == 1) {}
}

// Forks. Returns `next` in the child, and in the parent the step after the child's last.
static char **fork_and_wait(char **next) {
    int status = 0;
    pid_t child = check(fork(), "fork");
    if (child == 0) return next;
    if (waitpid(child, &status, 0) < 0 || status != 0) _exit(1);
    for (int depth = 1; depth > 0; next++) depth += !strcmp(*next, "fork") - !strcmp(*next, "exit");
    return next;
}

int main(int count, char **next) {
    entry_offset = strtol(getenv("ENTRY_OFFSET"), NULL, 0);
    for (next++; *next;) {
        const char *step = *next++;
        const char *second = *next ? next[1] : NULL;
#define IS(name) !strcmp(step, name)
        if (IS("self")) OWN(ID)(0);
        else if (IS("unload")) munmap(address_of(atoi(*next++)), SLOT_BYTES);
        else if (IS("dump")) write_lines(0, SLOT_COUNT - 1, O_TRUNC);
        else if (IS("jitdump")) open_jitdump();
        else if (IS("log")) log_code(atoi(*next++));
        else if (IS("flush")) write_jitdump(jitdump_buffered);
        else if (IS("spill")) write_jitdump(10);
        else if (IS("stop")) kill(atoi(getenv("RECORDER")), SIGSTOP);
        else if (IS("continue")) kill(atoi(getenv("RECORDER")), SIGCONT);
        else if (IS("sleep")) usleep(atol(*next++) * 1000);
        else if (IS("pause")) wait_for_line();
        else if (IS("fork")) next = fork_and_wait(next);
        else if (IS("exit")) _exit(0);
        else if (IS("exec")) check(execv(*next, next), *next);
        else if (IS("allocate")) {
            map_slot(atoi(*next++), PROT_READ | PROT_WRITE | PROT_EXEC, MAP_ANONYMOUS, -1);
        } else if (IS("call")) {
            int slot = atoi(*next++);
            ((void (*)(long))(address_of(slot) + entry_offset))(compiled_ids[slot]);
        } else if (IS("flood")) {
            for (long left = atol(*next++); left > 0; left--) prctl(PR_SET_NAME, "flood");
        } else {
            const char *first = *next;
            next += 2;
            if (IS("load")) load(atoi(first), second);
            else if (IS("move")) move_code(atoi(first), atoi(second));
            else if (IS("hide")) put_code(atoi(first), atol(second));
            else if (IS("patch")) copy_file(first, second, 0);
            else if (IS("overwrite")) copy_file(first, second, O_TRUNC);
            else if (IS("compile")) {
                put_code(atoi(first), atol(second));
                write_lines(atoi(first), atoi(first), O_APPEND);
            } else if (IS("recreate")) {
                unlink(second);
                copy_file(first, second, 0);
            } else if (IS("rename")) {
                copy_file(first, "copy", O_TRUNC);
                check(rename("copy", second), second);
            } else {
                fprintf(stderr, "unknown step %s\n", step);
                return 2;
            }
        }
    }
    return count < 2;
}
#endif
