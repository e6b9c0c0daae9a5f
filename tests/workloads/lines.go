// Burns CPU for MILLISECONDS in the standard library and the runtime: lines MILLISECONDS.
package main

import (
	"encoding/json"
	"os"
	"sort"
	"strconv"
	"time"
)

var state uint64

func step(value uint64) uint64 { return value*6364136223846793005 + value>>29 + 1 }

func twice(value uint64) uint64 { return step(step(value)) }

//go:noinline
func holder() {
	for i := 0; i < 50000; i++ {
		state = twice(state)
	}
}

func main() {
	milliseconds, _ := strconv.Atoi(os.Args[1])
	for began := time.Now(); time.Since(began).Milliseconds() < int64(milliseconds); {
		holder()
		counts := map[string]int{}
		var keys []string
		for i := 0; i < 500; i++ {
			state = step(state)
			keys = append(keys, strconv.FormatUint(state%700, 10))
			counts[keys[i]]++
		}
		sort.Strings(keys)
		text, _ := json.Marshal(counts)
		json.Unmarshal(text, &counts)
	}
}
