// A Go program whose call graph is known. Its arguments are the name of a job and a duration.
package main

import (
	"crypto/sha256"
	"os"
	"runtime"
	"syscall"
	"time"
)

var (
	sum    int
	buffer = make([]byte, 1<<20)
	kept   [][]*int
)

// leaf has no frame.
//
//go:noinline
func leaf() {
	for i := 0; i < 100000; i++ {
		sum += i * i
	}
}

// hash calls assembly that uses the frame pointer's register for its own data.
//
//go:noinline
func hash() { sum += int(sha256.Sum256(buffer)[0]) }

// clock goes through the vDSO, on the system stack.
//
//go:noinline
func clock() {
	for i := 0; i < 1000; i++ {
		sum += time.Now().Nanosecond()
	}
}

// allocate makes the runtime work on the system stack, and preempt it by signals.
//
//go:noinline
func allocate() {
	kept = append(kept[:len(kept)%200], make([]*int, 10000))
	leaf()
}

// signal runs the runtime's handler, on the signal stack.
//
//go:noinline
func signal() { syscall.Tgkill(syscall.Getpid(), syscall.Gettid(), syscall.SIGURG) }

// descend makes a stack that is deeper than its copy.
//
//go:noinline
func descend(depth int) int {
	var locals [128]int
	if depth == 0 {
		leaf()
		return 0
	}
	locals[depth%128] = descend(depth - 1)
	return locals[sum&127]
}

//go:noinline
func deep() { descend(60) }

var jobs = map[string]func(){
	"leaf": leaf, "hash": hash, "clock": clock, "allocate": allocate, "signal": signal, "deep": deep,
}

//go:noinline
func repeat(job func(), duration time.Duration) {
	for start := time.Now(); time.Since(start) < duration; {
		job()
	}
}

func main() {
	runtime.LockOSThread()
	duration, _ := time.ParseDuration(os.Args[2])
	repeat(jobs[os.Args[1]], duration)
}
