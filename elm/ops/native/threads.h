// A pool whose workers spin between jobs, since a decode step has hundreds that take less time than waking a thread.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "simd.h"

class Pool {
 public:
  explicit Pool(int threads) : size(threads) {
    for (int worker = 1; worker < threads; worker++) std::thread([this] { serve(); }).detach();
  }

  // Calls task(0) to task(count - 1). The caller works too, and alone if the pool is busy with another device.
  template <class Task>
  void run(Size count, const Task& task) {
    std::unique_lock<std::mutex> turn(turn_, std::defer_lock);
    if (count < 2 || size < 2 || !turn.try_lock()) {
      for (Size index = 0; index < count; index++) task(index);
      return;
    }
    task_ = &task;
    call_ = [](const void* erased, Size index) { (*static_cast<const Task*>(erased))(index); };
    count_ = count;
    unfinished_.store(count, std::memory_order_relaxed);
    unclaimed_.store(count);
    for (Size helper = 1; borrow && helper < std::min<Size>(size, count); helper++) borrow([this] { work(); });
    if (!borrow && sleepers_.load() > 0) {
      { std::lock_guard<std::mutex> guard(sleep_); }
      wake_.notify_all();
    }
    work();
    for (int spins = 0; unfinished_.load(std::memory_order_acquire) > 0; spins++) relax(spins);
    if (failed_ && failed_.exchange(false)) throw std::bad_alloc();
  }

  const int size;
  // Runs a task on XLA's threads, which many tokens keep awake. The workers would compete with them.
  static inline thread_local std::function<void(std::function<void()>)> borrow;
  static void expect(Size tokens) { if (tokens <= 32) borrow = nullptr; }

 private:
  static void relax(int spins) {
    if (spins % 64 == 63) std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }

  // A job cannot end while one of its tasks is claimed, so a claim makes its fields safe to read.
  void work() {
    for (Size left; (left = unclaimed_.fetch_sub(1, std::memory_order_acquire)) > 0;) {
      try {
        call_(task_, count_ - left);
      } catch (const std::exception&) {  // Only allocations fail. Leaving a worker would abort.
        failed_ = true;
      }
      unfinished_.fetch_sub(1, std::memory_order_release);
    }
  }

  void serve() {
    using Clock = std::chrono::steady_clock;
    for (;; work()) {
      auto patience = Clock::now() + std::chrono::microseconds(300);
      for (int spins = 0; unclaimed_.load(std::memory_order_relaxed) <= 0; spins++) {
        relax(spins);
        if (spins % 16 == 15 && Clock::now() > patience) sleep();
      }
    }
  }

  void sleep() {
    std::unique_lock<std::mutex> lock(sleep_);
    sleepers_++;
    wake_.wait(lock, [this] { return unclaimed_.load() > 0; });
    sleepers_--;
  }

  alignas(64) std::atomic<Size> unclaimed_{0};
  const void* task_;
  void (*call_)(const void*, Size);
  Size count_;
  std::atomic<bool> failed_{false};
  alignas(64) std::atomic<Size> unfinished_{0};
  alignas(64) std::atomic<int> sleepers_{0};
  std::mutex turn_, sleep_;
  std::condition_variable wake_;
};

// Never destroyed, since its workers outlive `main`.
inline Pool* pool;
