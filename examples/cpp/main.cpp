// Calls one emitted kernel on an image of ones, and prints the sum of its result.
#include <iostream>
#include <memory>
#include <numeric>
#include <vector>

#include "softsign_conv.h"

struct alignas(64) Workspace {
  char bytes[SOFTSIGN_CONV_WORKSPACE_BYTES];
};

int main() {
  std::vector<float> x(SOFTSIGN_CONV_INPUT0_ELEMENTS, 1.0f), y(SOFTSIGN_CONV_OUTPUT0_ELEMENTS);
  auto workspace = std::make_unique<Workspace>();
  std::unique_ptr<stridec_pool, decltype(&stridec_pool_destroy)> pool(stridec_pool_create(0), stridec_pool_destroy);

  if (int status = softsign_conv_run(x.data(), y.data(), workspace.get(), pool.get())) {
    std::cerr << "softsign_conv_run returned " << status << '\n';
    return 1;
  }
  std::cout << std::accumulate(y.begin(), y.end(), 0.0) << '\n';
}
