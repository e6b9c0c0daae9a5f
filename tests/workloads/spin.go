// Burns for the duration in its argument, in code of its own and of the standard library.
package main

import (
	"crypto/sha256"
	"os"
	"sort"
	"strconv"
	"time"
)

//go:noinline
func spin(round int) byte {
	words := make([]string, 2000)
	for index := range words {
		words[index] = strconv.Itoa(index * 7919 % (round + 1000))
	}
	sort.Strings(words)
	return sha256.Sum256([]byte(words[0]))[0]
}

func main() {
	length, _ := time.ParseDuration(os.Args[1])
	for round, end := 0, time.Now().Add(length); time.Now().Before(end); round++ {
		spin(round)
	}
}
