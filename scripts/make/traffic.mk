# count-traffic: the emulator once more, with a hook before each load that a kernel makes.
# tests/traffic/meter.cpp has the hooks, which are those of GCC's address sanitizer for kernels.

COUNT_TRAFFIC := $(BUILD)/tests/count-traffic
RUN_GRID_SYMBOL := _ZN4simt8run_gridERKNS_4GridE

TRAFFIC_HOOK_FLAGS = -fsanitize=kernel-address --param asan-instrumentation-with-call-threshold=0 \
	--param asan-instrument-writes=0 --param asan-stack=0 --param asan-globals=0

# block.cpp makes the copies of cp.async, which must stay calls of memcpy.
METERED_SOURCES := $(GPU_KERNEL_SOURCES) tests/simt/block.cpp
METERED_OBJECTS := $(patsubst %,$(BUILD)/obj/traffic/%.o,$(METERED_SOURCES) tests/traffic/meter.cpp)
UNMETERED_OBJECTS := $(filter-out $(METERED_SOURCES:%=$(BUILD)/obj/simt/%.o),$(SIMT_OBJECTS))

$(BUILD)/obj/traffic/%.cu.o: %.cu
	@mkdir -p $(@D)
	$(CXX) $(SIMT_CXXFLAGS) $(SIMT_FLAGS) -x c++ -O1 -g0 -Wno-unknown-pragmas $(TRAFFIC_HOOK_FLAGS) \
		-c -o $@ $<

$(BUILD)/obj/traffic/%.cpp.o: %.cpp
	@mkdir -p $(@D)
	$(CXX) $(SIMT_CXXFLAGS) $(SIMT_FLAGS) -fno-builtin-memcpy -U_FORTIFY_SOURCE \
		-DRUN_GRID_SYMBOL='"$(RUN_GRID_SYMBOL)"' -c -o $@ $<

$(COUNT_TRAFFIC): $(BUILD)/obj/tests/traffic/main.o $(METERED_OBJECTS) $(UNMETERED_OBJECTS) $(SHARED)
	@mkdir -p $(@D)
	$(filter-out -shared,$(or $(LINK_SIMT),$(LINK_BACKEND))) -Wl,--wrap=memcpy,--wrap=$(RUN_GRID_SYMBOL) -o $@ $^ $(LIBS)

# census: the plain emulator, with a count of what these functions are asked to launch.
CENSUS := $(BUILD)/tests/census
COUNTED := gpu_launch blas_multiply launch_finish launch_split launch_expand launch_decode_gemms \
	launch_tiled_gemm paths_for

$(CENSUS): $(BUILD)/obj/tests/traffic/census.o $(SIMT_OBJECTS) $(SHARED)
	@mkdir -p $(@D)
	$(filter-out -shared,$(LINK_SIMT)) $(COUNTED:%=-Wl,--wrap=%) -o $@ $^ $(LIBS)

test-programs: $(COUNT_TRAFFIC) $(CENSUS)
