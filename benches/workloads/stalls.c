// stalls SECONDS: reads the clock in a loop, and prints each time in which it did not run for over
// 3 us, as `START END` in seconds. The first second does not count.
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
    static char buffer[1 << 24];
    setvbuf(stdout, buffer, _IOFBF, sizeof buffer);
    double seconds = argc > 1 ? atof(argv[1]) : 1, last = now(), start = last + 1;
    while (last < start + seconds) {
        double time = now();
        if (last > start && time - last > 3e-6) {
            printf("%.7f %.7f\n", last, time);
            time = now();
        }
        last = time;
    }
}
