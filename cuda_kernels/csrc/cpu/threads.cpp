#include "threads.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#if defined(__SSE2__)
#include <immintrin.h>
#endif

namespace {

// Adam's moments decay into subnormal numbers, which x86 computes many times more slowly.
class FlushSubnormals {
#if defined(__SSE2__)
  const unsigned saved_ = _mm_getcsr();

 public:
  FlushSubnormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }
#endif
};

struct Job {
  const std::function<void(int)>& work;
  const int tasks;
  std::atomic<int> next{0};
  std::once_flag failed{};
  std::exception_ptr error{};

  void run() {
    [[maybe_unused]] FlushSubnormals flush;
    try {
      for (int task = next++; task < tasks; task = next++) work(task);
    } catch (...) {
      std::call_once(failed, [&] { error = std::current_exception(); });
    }
  }
};

// Waking a thread takes as long as a small kernel, and the next kernel mostly follows at once. So a thread
// spins briefly before it sleeps, and yields meanwhile to any other thread that wants its core.
template <class Condition>
void wait_until(std::condition_variable& signal, std::unique_lock<std::mutex>& lock, const Condition& holds) {
  constexpr std::chrono::microseconds kLookout(200);
  lock.unlock();
  const auto end = std::chrono::steady_clock::now() + kLookout;
  while (!(holds() && lock.try_lock()) && std::chrono::steady_clock::now() < end) std::this_thread::yield();
  if (!lock) lock.lock();
  signal.wait(lock, holds);
}

class Pool {
 public:
  const pid_t process = getpid();

  void run(Job& job, int helpers) {
    const std::lock_guard one_job_at_a_time(caller_);
    std::unique_lock lock(state_);
    for (; started_ < helpers; ++started_) std::thread([this] { serve(); }).detach();
    job_ = &job, vacancies_ = helpers;
    lock.unlock();
    wake_.notify_all();
    job.run();
    lock.lock();
    vacancies_ = 0;
    wait_until(idle_, lock, [&] { return working_ == 0; });
  }

 private:
  void serve() {
    std::unique_lock lock(state_);
    while (true) {
      wait_until(wake_, lock, [&] { return vacancies_ > 0; });
      --vacancies_, ++working_;
      lock.unlock();
      job_->run();
      lock.lock();
      if (--working_ == 0) idle_.notify_one();
    }
  }

  std::mutex caller_, state_;
  std::condition_variable wake_, idle_;
  Job* job_ = nullptr;
  int started_ = 0;
  std::atomic<int> vacancies_{0}, working_{0};  // changed only under `state_`
};

// Never destroyed, since its threads wait on it until the process ends. A forked child makes its own.
Pool& pool() {
  static std::atomic<Pool*> current{new Pool};
  if (current.load()->process != getpid()) current = new Pool;
  return *current;
}

std::atomic<int> thread_count{1};

}  // namespace

void set_threads(int count) { thread_count = count; }

void parallel_for(int tasks, const std::function<void(int)>& work) {
  Job job{work, tasks};
  const int helpers = std::min(thread_count.load(), tasks) - 1;
  if (helpers > 0) {
    pool().run(job, helpers);
  } else {
    job.run();
  }
  if (job.error) std::rethrow_exception(job.error);
}
