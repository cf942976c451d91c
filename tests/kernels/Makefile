# Builds and runs the kernel tests. The top-level Makefile sets BUILD, FLAGS and, to emulate, CXX and RUNNER
# or EMULATION_FLAGS.
MAKEFLAGS += --no-builtin-rules
ROOT := ../..
VPATH := $(ROOT)
TARGETS := $(ROOT)/csrc/kernels/targets
SOURCES := $(subst $(ROOT)/,,$(wildcard $(ROOT)/csrc/kernels/*/*.cpp $(ROOT)/tests/kernels/*.cpp))
ARCHITECTURE := $(firstword $(subst -, ,$(shell $(CXX) -dumpmachine)))
ISAS := scalar $(basename $(notdir $(shell grep -l '^.define QOPS_' $$(grep -l $(ARCHITECTURE) $(TARGETS)/*.cpp))))
OBJECTS := $(filter-out %/simd.o,$(SOURCES:%.cpp=$(BUILD)/%.o)) $(ISAS:%=$(BUILD)/simd/%.o)
HEADERS := $(filter-out %/neon.h,$(wildcard $(ROOT)/csrc/kernels/*/*.h))

COMPILE = $(CXX) @$(ROOT)/csrc/compile_flags.txt $(FLAGS) -I$(ROOT)/csrc
COMPILE_OBJECT = $(COMPILE) $(if $(findstring avx512,$*)$(findstring vnni,$*),$(EMULATION_FLAGS)) -MMD -MP -c $< -o $@
GET_DEFINES = $(shell sed -n 's/^.define \(QOPS_.*\)/-D\1=/p' $(TARGETS)/$*.cpp)

run: $(BUILD)/test
	$(RUNNER) $<

# Each header compiles on its own.
check-headers: $(HEADERS:$(ROOT)/%=$(BUILD)/%.checked)

$(BUILD)/test: $(OBJECTS)
	@$(CXX) $(FLAGS) $^ -o $@

# The primitives are tested with the macros and the target features of each translation unit.
$(BUILD)/simd/%.o: tests/kernels/simd.cpp
	@mkdir -p $(@D)
	@$(COMPILE_OBJECT) $(GET_DEFINES) -DISA_NAME='"$*"' \
	    -DTARGET_BEGIN='$(lastword $(shell grep ^QOPS_TARGET_BEGIN $(TARGETS)/$*.cpp))'

$(BUILD)/%.o: %.cpp
	@mkdir -p $(@D)
	@$(COMPILE_OBJECT)

$(BUILD)/%.h.checked: %.h
	@mkdir -p $(@D)
	@echo '#include "$<"' | $(COMPILE) -march=sapphirerapids -fsyntax-only -x c++ -
	@touch $@

-include $(OBJECTS:.o=.d)
