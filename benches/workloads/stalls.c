// stalls SECONDS: reads the clock in a loop, and prints the fraction of the time that went to gaps
// of 5 us to 1 ms. Longer ones are not a profiler's. The first second does not count.
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
    double seconds = argc > 1 ? atof(argv[1]) : 1, last = now(), start = last + 1, lost = 0;
    while (last < start + seconds) {
        double time = now(), gap = time - last;
        if (last > start && gap > 5e-6 && gap < 1e-3) lost += gap;
        last = time;
    }
    printf("%f\n", lost / seconds);
}
