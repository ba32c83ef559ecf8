// A pool of threads that sleep when no calls come. No result depends on how many there are.
#pragma once
#include <functional>

void set_threads(int count);

// Calls work(0) ... work(tasks - 1), each once, on the caller and the pool. Rethrows a task's exception.
void parallel_for(int tasks, const std::function<void(int)>& work);
