// A program that moves the page of its hot function to other memory, at the same address.
//
//   moved_text WAY MS    move it, print "paused", and burn MS milliseconds of CPU in own_moved
//
//   fixed      map anonymous memory over it, copy the code back and protect it
//   writable   the same, with memory that is executable from the start and stays writable
//   mremap     move a finished copy there, of which the kernel reports nothing
//   memfd      map a shared memory file over it, as libhugetlbfs does
//   other      as fixed, but the page then holds other code than the file
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define PAGE 65536
#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS)
#define ALL (PROT_READ | PROT_WRITE | PROT_EXEC)

__attribute__((section("hot"), aligned(PAGE), noipa)) void own_moved(void) {
    for (volatile int count = 0; count < 1000000; count++) {}
}
asm(".section hot,\"ax\"\n.balign 65536\n.text");

int main(int count, char **arguments) {
    if (count != 3) return 2;
    const char *way = arguments[1];
    char *text = (char *)own_moved;
    char *copy = mmap(0, PAGE, ALL, ANONYMOUS, -1, 0);
    memcpy(copy, text, PAGE);
    if (!strcmp(way, "other")) copy[PAGE - 1] ^= 1;
    if (!strcmp(way, "mremap")) {
        mremap(copy, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, text);
    } else if (!strcmp(way, "memfd")) {
        int file = memfd_create("text", 0);
        if (write(file, copy, PAGE) != PAGE) return 1;
        mmap(text, PAGE, PROT_READ | PROT_EXEC, MAP_SHARED | MAP_FIXED, file, 0);
    } else {
        int is_writable = !strcmp(way, "writable");
        mmap(text, PAGE, is_writable ? ALL : PROT_READ | PROT_WRITE, ANONYMOUS | MAP_FIXED, -1, 0);
        memcpy(text, copy, PAGE);
        if (!is_writable) mprotect(text, PAGE, PROT_READ | PROT_EXEC);
    }
    __builtin___clear_cache(text, text + PAGE);
    puts("paused");
    fflush(stdout);
    while (clock() < atol(arguments[2]) * (CLOCKS_PER_SEC / 1000)) own_moved();
    return 0;
}
