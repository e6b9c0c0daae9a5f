// Adds a job to stacks.go that calls C.
package main

// __attribute__((noinline)) static void c_leaf(void) { for (volatile int i = 0; i < 100000; i++) {} }
// __attribute__((noinline)) void c_work(void) { c_leaf(); asm(""); }
import "C"

//go:noinline
func native() { C.c_work() }

func init() { jobs["native"] = native }
