// Burns CPU for MILLISECONDS in the templates of the standard library: lines MILLISECONDS.
#include <algorithm>
#include <cstdlib>
#include <ctime>
#include <map>
#include <random>
#include <string>
#include <unordered_map>
#include <vector>

int main(int, char **argv) {
    std::mt19937 random;
    volatile size_t sink = 0;
    while (clock() < atol(argv[1]) * (CLOCKS_PER_SEC / 1000)) {
        std::vector<unsigned> numbers(2000);
        std::generate(numbers.begin(), numbers.end(), std::ref(random));
        std::map<std::string, int> by_text;
        std::unordered_map<unsigned, int> by_number;
        for (unsigned number : numbers) {
            by_text[std::to_string(number % 500)]++;
            by_number[number % 700]++;
        }
        std::sort(numbers.begin(), numbers.end());
        sink = sink + by_text.size() + by_number.size() + numbers[0];
    }
}
