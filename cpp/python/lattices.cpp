// Bindings for the scores and paths of acyclic graphs, and for dense intersection.
#include <stdexcept>

#include "lattices/dense.h"
#include "lattices/paths.h"
#include "lattices/sweep.h"
#include "python/arrays.h"
#include "python/bindings.h"
#include "python/structure.h"

namespace asrloss::python {
namespace {

using lattices::Dag;
using Doubles = Array<double>;

template <class Work>
auto without_gil(const Work& work) {
  const py::gil_scoped_release release;
  return work();
}

Doubles score_states(const Dag& dag, const Doubles& scores, bool backward, Semiring semiring,
                     int threads) {
  Doubles values(dag.num_states());
  double* out = values.mutable_data();
  without_gil([&] {
    lattices::score_states(dag, {backward, semiring, threads}, sized(scores, dag.num_arcs()), out);
  });
  return values;
}

Doubles differentiate(const Dag& dag, const Doubles& scores, const Doubles& values,
                      const Doubles& upstream, bool backward, Semiring semiring, int threads) {
  Doubles gradient(dag.num_arcs());
  double* out = gradient.mutable_data();
  without_gil([&] {
    lattices::differentiate_states(dag, {backward, semiring, threads},
                                   sized(scores, dag.num_arcs()), sized(values, dag.num_states()),
                                   sized(upstream, dag.num_states()), out);
  });
  return gradient;
}

// The best path of each graph if there is no count.
py::tuple find_paths(const Dag& dag, const Doubles& scores, std::optional<int64_t> count,
                     int threads) {
  const double* data = sized(scores, dag.num_arcs());
  lattices::Paths paths = without_gil([&] {
    return count ? lattices::spread_paths(dag, data, *count, threads)
                 : lattices::best_paths(dag, data, threads);
  });
  return py::make_tuple(give<int64_t>(paths.graph_splits), give<int64_t>(paths.path_splits),
                        give<int32_t>(paths.arcs));
}

using Beams = std::tuple<double, int64_t, int64_t, double, bool>;

py::tuple intersect_dense(const Structure& structure, const Doubles& scores,
                          const py::array& frames, const std::vector<lattices::Segment>& segments,
                          const std::optional<Beams>& beams, int64_t max_states, int64_t max_arcs,
                          int threads) {
  const lattices::Emissions emissions{static_cast<const char*>(frames.data()),
                                      holds_doubles(frames, 3),
                                      {frames.shape(0), frames.shape(1), frames.shape(2)},
                                      {frames.strides(0), frames.strides(1), frames.strides(2)}};
  lattices::DenseOptions options{std::nullopt, max_states, max_arcs, threads};
  if (beams) {
    const auto [search, least, most, output, partial] = *beams;
    if (!(search >= 0 && output >= 0 && most > 0)) throw std::invalid_argument("bad beams");
    options.pruning = lattices::Pruning{search, least, most, output, partial};
  }
  const std::vector<algorithms::Graph> graphs = read_graphs(structure);
  const double* data = sized(scores, num_arcs(structure));
  algorithms::Output out = without_gil(
      [&] { return lattices::intersect_dense(graphs, data, emissions, segments, options); });
  return give_graphs(out);
}

}  // namespace

void bind_lattices(py::module_& module) {
  py::class_<Dag>(module, "Dag")
      .def(py::init([](const Structure& structure) {
        const std::vector<algorithms::Graph> graphs = read_graphs(structure);
        return without_gil([&] { return Dag(graphs); });
      }))
      .def("score_states", score_states)
      .def("differentiate", differentiate)
      .def("find_paths", find_paths);
  module.def("intersect_dense", intersect_dense);
}

}  // namespace asrloss::python
