KERNELS = ../../kernels
BUILD = build
FLAGS = -DTILE_Q=64 -DNBATCH_FA=32 -DTILES=4 -DQ_VECTORS=2

# Phony, because make cannot see that FLAGS changed.
.PHONY: engine
engine:
	mkdir -p "$(BUILD)"
	$(CXX) -std=c++17 -O2 -march=native -fopenmp -ffp-contract=fast -I"$(KERNELS)" $(FLAGS) \
		engine.cpp -o "$(BUILD)/engine"
