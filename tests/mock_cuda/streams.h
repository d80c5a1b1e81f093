// Part of a mock of CUDA, for tests: streams that run in the worst order that their events allow. It is not a GPU.
// Work runs only when the host waits for it. With MOCK_CUDA_EARLY=copies or =kernels, side streams or default ones
// instead run whatever they can at once, and so overtake the others.
#include <deque>
#include <functional>
#include <mutex>

struct Stream;
struct Event {
  Stream* stream = nullptr;
  size_t position = 0, queries = 0;
  bool is_reached() const;
  void reach() const;
};
struct Work { std::function<void()> run; Event after; };

static std::recursive_mutex lock;
static std::vector<Stream*> side_streams;

struct Stream {
  Stream* owner = nullptr;  // of a side stream, its context
  std::deque<Work> waiting;
  size_t done = 0;

  Event mark() { return {this, done + waiting.size()}; }
  void finish() { mark().reach(); }
  void step() {
    waiting.front().after.reach();
    if (waiting.front().run) waiting.front().run();
    waiting.pop_front(), done++;
  }
  void add(Work work) {
    waiting.push_back(work);
    if (!strcmp(getenv("MOCK_CUDA_EARLY") ?: "", owner ? "copies" : "kernels"))
      while (!waiting.empty() && waiting.front().after.is_reached()) step();
  }
};

bool Event::is_reached() const { return !stream || stream->done >= position; }
void Event::reach() const { while (!is_reached()) stream->step(); }
