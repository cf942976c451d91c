// Tests the kernels without torch, so that they can run under sanitizers and emulators.
#define DOCTEST_CONFIG_IMPLEMENT
#include "support.h"

namespace qops::test {

std::vector<const Isa*> get_tested_isas() {
#if defined(QOPS_EMULATE_X86)
  std::vector<const Isa*> isas;
  std::ranges::copy_if(get_all_isas(), std::back_inserter(isas),
                       [](const Isa* isa) { return isa->required_features & ~kAvx2; });
  return isas;
#else
  return get_available_isas();
#endif
}

}  // namespace qops::test

int main(int argument_count, char** arguments) {
  for (const qops::Isa* isa : qops::get_all_isas()) {
    const bool is_tested = std::ranges::count(qops::test::get_tested_isas(), isa);
    std::printf("%s: %s\n", isa->name, is_tested ? "tested" : "skipped");
  }
  return doctest::Context(argument_count, arguments).run();
}
