// subject.c's counterpart, with the kinds of names that C++ has.
extern "C" {
#include "driver.h"
}

#include <cstdio>
#include <functional>
#include <unistd.h>
#include <vector>

#define NOT_INLINED __attribute__((noinline))

static volatile int count;
static const std::vector<int> none;

namespace data
{
namespace
{
NOT_INLINED void wait(int, const char *)
{
    std::printf("ready\t%d\n", gettid());
    std::fflush(stdout);
    count = pause(); // at wait
}
} // namespace

template <typename T> struct Loader {
    template <typename U> NOT_INLINED std::vector<T> fetch(const std::vector<U> &) const &
    {
        wait(count, "");
        return {};
    }
    template <typename U> NOT_INLINED int operator+(const std::vector<U> &)
    {
        return (int)fetch(std::vector<char>()).size();
    }
};
} // namespace data

int main()
{
    driver_start();
    std::function<void()> step = [] { count = data::Loader<float>() + none; }; // at lambda
    step();
    return count;
}
