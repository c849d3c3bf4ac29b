// The kernels' own check as a program, for processors that can only be emulated.
#include <cstdio>

#include "self_check.h"

int main() {
  pool = new Pool(1);
  std::printf("%d %d", products_are_right(false), products_are_right(true));
}
