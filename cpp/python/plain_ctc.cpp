// A call of plain CTC in few steps, straight from Python's lists. It accepts only what is
// surely right, and leaves all else to the general path, whose checks say what is wrong.
#include <algorithm>
#include <cmath>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "cpu/job.h"
#include "python/addresses.h"
#include "python/bindings.h"

namespace asrloss::python {

namespace {

class CtcArguments {
 public:
  // Whether the call is plain. Each column but the blank's is a token.
  bool read(const ScoreArray& scores, py::handle targets, py::handle input_lengths,
            py::handle target_lengths, py::handle blank, py::handle num_tokens) {
    const int64_t size = scores.sequences;
    const int64_t last = scores.columns - 1;
    if (!num_tokens.is_none() && below(num_tokens, scores.columns) != last) return false;
    const int64_t blank_id = below(blank, last + 1);
    if (size == 0 || last < 1 || last > kHighestId || blank_id == kBad || !is_list(targets))
      return false;
    frames_.assign(size, scores.frames);
    if (!input_lengths.is_none() && !read_all(input_lengths, scores.frames + 1, frames_))
      return false;
    lengths_.resize(size);
    const bool has_lengths = !target_lengths.is_none();
    if (has_lengths && !read_all(target_lengths, scores.frames + 1, lengths_)) return false;

    const bool has_rows = length_of(targets) > 0 && is_list(item(targets, 0));
    const int64_t total = std::accumulate(lengths_.begin(), lengths_.end(), int64_t{0});
    if (has_rows ? length_of(targets) != size
                 : !has_lengths || total == 0 || length_of(targets) != total) {
      return false;
    }
    for (int64_t n = 0, next = 0; n < size; ++n) {
      const py::handle row = has_rows ? item(targets, n) : targets;
      if (!is_list(row)) return false;
      if (!has_lengths) lengths_[n] = length_of(row);
      if (has_rows) next = 0;
      if (next + lengths_[n] > length_of(row) || lengths_[n] > frames_[n]) return false;
      std::vector<int32_t> tokens(lengths_[n]);
      for (int32_t& token : tokens) {
        token = static_cast<int32_t>(below(item(row, next++), last + 1));
        if (token == kBad || token == blank_id) return false;
      }
      CtcChain chain = CtcChain::of(std::move(tokens), static_cast<int32_t>(blank_id));
      if (chain.fewest_frames() > frames_[n]) return false;  // before any work is wasted
      graphs_.emplace_back(std::move(chain));
    }
    return true;
  }

  // What each utterance's loss is divided by; nothing if there is no such reduction.
  std::optional<std::vector<int64_t>> divisors(py::handle reduction) const {
    const auto is = [&](const char* name) {
      return PyUnicode_CheckExact(reduction.ptr()) &&
             PyUnicode_CompareWithASCIIString(reduction.ptr(), name) == 0;
    };
    std::vector<int64_t> each(lengths_.size(), 1);
    if (is("mean")) {
      std::transform(lengths_.begin(), lengths_.end(), each.begin(), [&](int64_t length) {
        return std::max<int64_t>(length, 1) * static_cast<int64_t>(lengths_.size());
      });
    } else if (is("frame")) {
      const int64_t frames = std::accumulate(frames_.begin(), frames_.end(), int64_t{0});
      std::fill(each.begin(), each.end(), std::max<int64_t>(frames, 1));
    } else if (!is("sum") && !is("none")) {
      return std::nullopt;
    }
    return each;
  }

  // Gives up the graphs.
  void move_into(Request& request) {
    for (size_t n = 0; n < frames_.size(); ++n) {
      request.segments.push_back({static_cast<int64_t>(n), 0, frames_[n]});
    }
    request.terms.push_back(
        {std::make_shared<cpu::GraphBatch>(std::move(graphs_)), nullptr, 0, false});
  }

 private:
  static constexpr int64_t kBad = -1;
  static constexpr int64_t kHighestId = 1 << 24;

  static bool is_list(py::handle value) {
    return PyList_CheckExact(value.ptr()) || PyTuple_CheckExact(value.ptr());
  }
  static int64_t length_of(py::handle list) { return PySequence_Fast_GET_SIZE(list.ptr()); }
  static py::handle item(py::handle list, int64_t i) {
    return PySequence_Fast_GET_ITEM(list.ptr(), i);
  }

  // An int in [0, bound), or kBad.
  static int64_t below(py::handle value, int64_t bound) {
    if (!PyLong_CheckExact(value.ptr())) return kBad;
    int overflow = 0;  // which gives -1
    const int64_t number = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
    return number >= 0 && number < bound ? number : kBad;
  }

  static bool read_all(py::handle list, int64_t bound, std::vector<int64_t>& out) {
    if (!is_list(list) || length_of(list) != static_cast<int64_t>(out.size())) return false;
    for (int64_t i = 0; i < length_of(list); ++i) out[i] = below(item(list, i), bound);
    return std::find(out.begin(), out.end(), kBad) == out.end();
  }

  std::vector<int64_t> frames_;
  std::vector<int64_t> lengths_;
  std::vector<AnyGraph> graphs_;
};

class PlainCtc {
 public:
  PlainCtc(cpu::Job job, std::vector<int64_t> divisors, bool sums)
      : job_(std::move(job)), divisors_(std::move(divisors)), sums_(sums) {}

  int64_t result_bytes() const { return job_.result_bytes(); }

  // Returns whether each utterance has a finite loss, and then `address` has the reduced one.
  bool run(Address address, Address results) {
    auto* loss = at<float>(address);
    std::vector<double> totals(divisors_.size());
    std::vector<int8_t> codes(2 * totals.size());
    std::vector<double> offsets(totals.size());  // of which one term has none
    job_.run(at(results), totals.data(), offsets.data(), codes.data());
    double sum = 0;
    for (size_t n = 0; n < totals.size(); ++n) {
      if (!std::isfinite(static_cast<float>(totals[n]))) return false;
      const double each = -totals[n] / static_cast<double>(divisors_[n]);
      sum += each;
      if (!sums_) loss[n] = static_cast<float>(each);
    }
    if (sums_) *loss = static_cast<float>(sum);
    return true;
  }

  // `upstream` has a value for each of the loss's.
  void write_gradient(Address results, std::vector<double> upstream,
                      const ArrayTuple& gradient) const {
    upstream.resize(divisors_.size(), upstream.at(0));
    for (size_t n = 0; n < upstream.size(); ++n) upstream[n] /= -static_cast<double>(divisors_[n]);
    job_.write_score_gradient(at(results), upstream.data(), to_array(gradient));
  }

 private:
  cpu::Job job_;
  std::vector<int64_t> divisors_;
  bool sums_;
};

// Null if the general path must take over.
std::unique_ptr<PlainCtc> plain_ctc(const ArrayTuple& scores, py::handle targets,
                                    py::handle input_lengths, py::handle target_lengths,
                                    py::handle blank, py::handle num_tokens, py::handle reduction,
                                    bool sums, bool wants_gradient, Method method,
                                    const std::string& instruction_set, int threads) {
  Request request{to_array(scores), {}, {}, Semiring::kLog, method, wants_gradient, false, 0};
  CtcArguments call;
  if (!call.read(request.scores, targets, input_lengths, target_lengths, blank, num_tokens)) {
    return nullptr;
  }
  auto divisors = call.divisors(reduction);
  if (!divisors) return nullptr;
  call.move_into(request);
  return std::make_unique<PlainCtc>(
      cpu::Job(std::move(request), cpu::find_kernels(instruction_set), threads),
      std::move(*divisors), sums);
}

}  // namespace

void bind_plain_ctc(py::module_& module) {
  py::class_<PlainCtc>(module, "PlainCtc")
      .def("result_bytes", &PlainCtc::result_bytes)
      .def("run", &PlainCtc::run, WithoutGil())
      .def("write_gradient", &PlainCtc::write_gradient, WithoutGil());
  module.def("plain_ctc", plain_ctc);
}

}  // namespace asrloss::python
