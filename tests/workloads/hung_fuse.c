// hung_fuse MOUNT_POINT FILE PID: serves FILE as MOUNT_POINT/x, and never answers the process PID.
//
// It prints "mounted" when it is ready, and "hanging" for each request that it leaves unanswered.
#include <errno.h>
#include <fcntl.h>
#include <linux/fuse.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#define FILE_NODE 2
#define BUFFER_BYTES (1 << 20)

static int device, file;

static void reply(const struct fuse_in_header *request, int error, void *body, size_t size) {
    struct fuse_out_header header = {sizeof header + size, -error, request->unique};
    struct iovec parts[] = {{&header, sizeof header}, {body, size}};
    if (writev(device, parts, 2) < 0) perror("reply");
}

static struct fuse_attr attributes(uint64_t node) {
    return (struct fuse_attr){
        .ino = node,
        .size = lseek(file, 0, SEEK_END),
        .mode = (node == FILE_NODE ? S_IFREG : S_IFDIR) | 0755,
        .nlink = 1,
    };
}

static void answer(const struct fuse_in_header *request) {
    static char contents[BUFFER_BYTES];
    if (request->opcode == FUSE_INIT) {
        struct fuse_init_out init = {.major = 7, .minor = 31, .max_write = 4096};
        reply(request, 0, &init, sizeof init);
    } else if (request->opcode == FUSE_LOOKUP) {
        struct fuse_entry_out entry = {.nodeid = FILE_NODE, .attr = attributes(FILE_NODE)};
        reply(request, 0, &entry, sizeof entry);
    } else if (request->opcode == FUSE_GETATTR) {
        struct fuse_attr_out status = {.attr = attributes(request->nodeid)};
        reply(request, 0, &status, sizeof status);
    } else if (request->opcode == FUSE_OPEN) {
        struct fuse_open_out opened = {0};
        reply(request, 0, &opened, sizeof opened);
    } else if (request->opcode == FUSE_READ) {
        const struct fuse_read_in *range = (const void *)(request + 1);
        reply(request, 0, contents, pread(file, contents, range->size, range->offset));
    } else {
        reply(request, ENOSYS, NULL, 0);
    }
}

int main(int count, char **arguments) {
    static uint64_t buffer[BUFFER_BYTES / 8];
    const struct fuse_in_header *request = (const void *)buffer;
    char text[128];
    if (count != 4) return 2;
    device = open("/dev/fuse", O_RDWR);
    file = open(arguments[2], O_RDONLY);
    snprintf(text, sizeof text, "fd=%d,rootmode=40000,user_id=0,group_id=0,allow_other", device);
    if (mount("test", arguments[1], "fuse", 0, text) < 0) {
        perror("mount");
        return 1;
    }
    setlinebuf(stdout);
    puts("mounted");
    while (read(device, buffer, sizeof buffer) > 0) {
        uint32_t opcode = request->opcode;
        // These get no reply.
        if (opcode == FUSE_FORGET || opcode == FUSE_BATCH_FORGET || opcode == FUSE_INTERRUPT) {
            continue;
        }
        snprintf(text, sizeof text, "/proc/%s/task/%u", arguments[3], request->pid);
        if (access(text, F_OK) == 0) puts("hanging");
        else answer(request);
    }
    return 0;
}
