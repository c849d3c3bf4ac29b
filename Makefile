PYTHON ?= python3
CUDA_PYTHON ?= python3.12
VENV ?= .venv
PEERS ?= .venv-peers
CUDA ?= .venv-cuda
MERGEKIT ?= .venv-mergekit
export ELM_OPENVINO ?= .venv-openvino
# pyproject.toml describes the markers.
MARKS ?= not exhaustive
# The folder of public data sets and reference outputs that the peer tests and benchmarks read.
export ELM_SHARED ?= $(abspath ../shared)
# Without its bytecode cache, Python would compile JAX and PyTorch anew in every process.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-slow test-all test-examples test-peers test-gptq test-asan test-arm test-gpu lint bench bench-quality bench-avx2 bench-gpu

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet uv
	$(VENV)/bin/uv pip install --quiet --compile-bytecode --python $(VENV) --editable . --group test --group lint
	touch $@

# PyTorch has an environment of its own, so that `make test` proves that elm runs without it.
$(PEERS)/.installed: pyproject.toml
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet --no-compile uv torch==2.13.0
	$(PEERS)/bin/uv pip install --quiet --python $(PEERS) --editable . --group test --group peers
	touch $@

# XLA compiles for a GPU without one, from jax 0.12 on, which needs Python 3.12.
$(CUDA)/.installed: pyproject.toml | install
	$(VENV)/bin/uv venv --quiet --clear --python $(CUDA_PYTHON) $(CUDA)
	$(VENV)/bin/uv pip install --quiet --python $(CUDA) --editable '.[cuda]' pytest pytest-xdist nvidia-cuda-nvdisasm
	touch $@

# mergekit pins versions of its own. The merge benchmark runs it as a program.
$(MERGEKIT)/.installed:
	$(PYTHON) -m venv $(MERGEKIT)
	$(MERGEKIT)/bin/pip install --quiet uv torch==2.13.0
	$(MERGEKIT)/bin/uv pip install --quiet --compile-bytecode --python $(MERGEKIT) mergekit==0.1.5
	touch $@

# OpenVINO's converter pins an older transformers.
$(ELM_OPENVINO)/.installed:
	$(PYTHON) -m venv $(ELM_OPENVINO)
	$(ELM_OPENVINO)/bin/pip install --quiet uv torch==2.13.0
	echo torchvision > $(ELM_OPENVINO)/excluded.txt
	$(ELM_OPENVINO)/bin/uv pip install --quiet --python $(ELM_OPENVINO) --excludes $(ELM_OPENVINO)/excluded.txt 'optimum-intel[openvino]' nncf torch==2.13.0
	touch $@

demo: install
	$(VENV)/bin/elm run recipes/demo.yaml

# Most tests compile without XLA's optimizers, which take most of the time.
test: install
	ELM_QUICK_COMPILE=1 $(VENV)/bin/pytest -q -n 2 --dist loadfile -m "not slow and not exhaustive" $(ARGS)

test-slow: install
	ELM_QUICK_COMPILE=1 $(VENV)/bin/pytest -q -n 2 --dist loadfile -m "slow and not exhaustive" $(ARGS)

test-all: install
	ELM_QUICK_COMPILE=1 $(VENV)/bin/pytest -q -n 2 --dist loadfile $(ARGS)
	$(MAKE) test-examples test-peers test-gptq test-asan test-arm test-gpu MARKS=

test-examples: install
	ELM_QUICK_COMPILE=1 $(VENV)/bin/pytest -q -n 2 --dist loadfile tests/examples $(ARGS)

# Those on published models keep the optimizers, as users do.
test-peers: PUBLISHED = $(foreach name,real_checkpoints training generation llama_cpp,tests/peers/test_$(name).py)
test-peers: $(PEERS)/.installed
	ELM_QUICK_COMPILE=1 $(PEERS)/bin/pytest -q -n 2 --dist loadfile tests/peers $(addprefix --ignore=,$(PUBLISHED)) -m "$(MARKS)" $(ARGS)
	$(PEERS)/bin/pytest -q -n 2 --dist loadfile $(PUBLISHED) -m "$(MARKS)" $(ARGS)

# GPTQModel pins an older NumPy and patches transformers, so it has a folder and a process of its own.
test-gptq: $(PEERS)/.installed
	$(PEERS)/bin/uv pip install --quiet --python $(PEERS) --no-deps --target $(PEERS)/gptqmodel \
		gptqmodel==7.6.0 defuser device-smi logbar ninja pillow pypcre tokenicer torchao
	PYTHONPATH=$(PEERS)/gptqmodel $(PEERS)/bin/python -c "import gptqmodel"
	ELM_QUICK_COMPILE=1 PYTHONPATH=$(PEERS)/gptqmodel $(PEERS)/bin/pytest -q tests/peers/test_packing_libraries.py -k "gptq or awq" -m "$(MARKS)" $(ARGS)

test-gpu: $(CUDA)/.installed
	$(CUDA)/bin/pytest -q -n 2 tests/gpu -m "$(MARKS)" $(ARGS)

# Python is not built with AddressSanitizer, so its runtime must load first, and the C++ library for its exceptions.
# Checks as calls compile faster than inline ones.
test-asan: install
	ELM_CXXFLAGS="-fsanitize=address -O1 -g1 --param=asan-instrumentation-with-call-threshold=0" ELM_QUICK_COMPILE=1 ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	$(VENV)/bin/pytest -q --capture=sys tests/ops/native/test_handlers.py tests/ops/matmul/test_products.py \
		tests/ops/matmul/test_integer_products.py tests/ops/test_multi_lora.py \
		tests/ops/attention/test_paged.py tests/ops/attention/test_sequences.py tests/ops/recurrent/test_linear_attention.py \
		-k "not without_a_compiler" -m "$(MARKS)" $(ARGS)

test-arm: install
	$(VENV)/bin/pytest -q tests/ops/native/test_arm.py -m "$(MARKS)" $(ARGS)

# llama.cpp is built for this processor, which takes some minutes. A generic build would be no fair peer.
$(PEERS)/.llama-cpp: | $(PEERS)/.installed
	CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" $(PEERS)/bin/pip install --quiet --no-binary llama-cpp-python llama-cpp-python
	touch $@

$(PEERS)/.engines: $(PEERS)/.installed | $(PEERS)/.llama-cpp $(ELM_OPENVINO)/.installed
	$(PEERS)/bin/uv pip install --quiet --python $(PEERS) openvino-genai faster-whisper
	touch $@

bench: $(PEERS)/.engines $(MERGEKIT)/.installed
	$(PEERS)/bin/python -m benchmarks $(ARGS)

# It needs llama.cpp's `llama-imatrix` and `llama-quantize`, on PATH or in LLAMA_CPP_BIN.
bench-quality: $(PEERS)/.installed $(PEERS)/.llama-cpp
	$(PEERS)/bin/python -m benchmarks.quality $(ARGS)

$(PEERS)/llama-avx2: | $(PEERS)/.installed
	CMAKE_ARGS="-DGGML_NATIVE=OFF -DGGML_AVX2=ON -DGGML_FMA=ON -DGGML_F16C=ON -DGGML_BMI2=ON -DLLAVA_BUILD=OFF" \
	$(PEERS)/bin/pip install --quiet --no-cache-dir --no-deps --no-binary llama-cpp-python --target $@ llama-cpp-python

# Both sides keep to AVX2, as on most laptops.
bench-avx2: CASES = decoding.int4_large embedding.minilm_corpus embedding.minilm_query training.dense_fp32 generation.batch_fp32
bench-avx2: $(PEERS)/.engines $(PEERS)/llama-avx2
	ELM_KERNELS=avx2 XLA_FLAGS=--xla_cpu_max_isa=AVX2 PYTHONPATH=$(PEERS)/llama-avx2 \
	ATEN_CPU_CAPABILITY=avx2 MKL_ENABLE_INSTRUCTIONS=AVX2 ONEDNN_MAX_CPU_ISA=AVX2 CT2_FORCE_CPU_ISA=AVX2 \
	$(PEERS)/bin/python -m benchmarks $(CASES) --out runs/benchmarks-avx2.json $(ARGS)

# It installs nothing, not even elm. docs/benchmarks.md says what $(PYTHON) needs. ELM_BENCH_TINY=1 runs on a CPU.
bench-gpu:
	$(PYTHON) -m benchmarks.gpu $(ARGS)

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports
