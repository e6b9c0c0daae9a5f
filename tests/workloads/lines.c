// Burns CPU for MILLISECONDS in functions that -O2 inlines: lines MILLISECONDS.
// With -DPART it is a second compilation unit, which link-time optimization inlines into the first.
#include <stdlib.h>
#include <time.h>

#define INLINE static inline __attribute__((always_inline))
unsigned long other_unit(unsigned long value);

#ifdef PART
INLINE unsigned long rotate(unsigned long value, int bits) {
    return value << bits | value >> (64 - bits);
}

unsigned long other_unit(unsigned long value) {
    return rotate(value * 0x9e3779b97f4a7c15, 23) ^ rotate(value, 5);
}
#else
static volatile unsigned long sink;

INLINE unsigned long inner(unsigned long value) {
    for (int i = 0; i < 2000; i++) {
        value = value * 6364136223846793005 + (value >> 29);
    }
    return value;
}

INLINE unsigned long middle(unsigned long value) {
    return inner(value) + 1;
}

__attribute__((noinline)) void holder(void) {
    sink = middle(sink);
}

INLINE void call_holder(void) {
    holder();
    for (int i = 0; i < 100; i++) {
        sink = other_unit(sink) % (sink | 3);
    }
}

int main(int argc, char **argv) {
    long end = argc > 1 ? atol(argv[1]) * (CLOCKS_PER_SEC / 1000) : 0;
    while (clock() < end) {
        for (int i = 0; i < 100; i++) {
            call_holder();
        }
    }
    return 0;
}
#endif
