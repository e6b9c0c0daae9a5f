// A library to preload. In what its process reads from /proc/PID/maps, each file below a directory
// called "overlay" has the minor device number ff.
#define _GNU_SOURCE
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static int is_maps_file(int file) {
    char link[64], path[128];
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    ssize_t length = readlink(link, path, sizeof path);
    return length > 5 && !memcmp(path + length - 5, "/maps", 5);
}

ssize_t read(int file, void *buffer, size_t size) {
    ssize_t count = syscall(SYS_read, file, buffer, size);
    if (count <= 0 || !is_maps_file(file)) return count;
    char *end = (char *)buffer + count, *newline;
    for (char *line = buffer; (newline = memchr(line, '\n', end - line)); line = newline + 1) {
        char *colon = memchr(line, ':', newline - line);
        if (colon && memmem(line, newline - line, "/overlay/", 9)) memcpy(colon + 1, "ff", 2);
    }
    return count;
}
