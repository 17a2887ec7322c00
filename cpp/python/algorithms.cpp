// Bindings for the graph algorithms. Each takes vectors of graphs and returns one, as arrays.
#include "algorithms/algorithms.h"

#include <utility>

#include "python/arrays.h"
#include "python/bindings.h"
#include "python/structure.h"

namespace asrloss::python {
namespace {

namespace alg = algorithms;
using alg::Output;

template <class Fill>
py::tuple build_graphs(const Fill& fill) {
  Output out;
  {
    const py::gil_scoped_release release;
    fill(out);
  }
  return give_graphs(out);
}

template <class Algorithm>
py::tuple for_each_graph(const Structure& structure, const Algorithm& algorithm) {
  const std::vector<alg::Graph> graphs = read_graphs(structure);
  return build_graphs([&](Output& out) {
    for (const alg::Graph& graph : graphs) algorithm(graph, out);
  });
}

template <class Builder>
py::tuple for_each_row(const Array<int64_t>& splits, const NarrowedArray<int32_t>& labels,
                       const Builder& builder) {
  check_splits(splits, labels.size());
  const int64_t count = splits.size() - 1;
  const int64_t* first = splits.data();
  return build_graphs([&](Output& out) {
    for (int64_t n = 0; n < count; ++n) {
      builder(labels.data() + first[n], narrow(first[n + 1] - first[n]), out);
    }
  });
}

py::tuple linear_fsa(const Array<int64_t>& splits, const NarrowedArray<int32_t>& labels) {
  return for_each_row(splits, labels, alg::linear_fsa);
}

py::tuple ctc_graph(const Array<int64_t>& splits, const NarrowedArray<int32_t>& tokens,
                    bool modified) {
  return for_each_row(splits, tokens, [&](const int32_t* row, int32_t count, Output& out) {
    alg::ctc_graph(row, count, modified, out);
  });
}

py::tuple ctc_topo(int32_t max_token, bool modified) {
  return build_graphs([&](Output& out) { alg::ctc_topo(max_token, modified, out); });
}

py::tuple trivial_graph(int32_t max_token) {
  return build_graphs([&](Output& out) { alg::trivial_graph(max_token, out); });
}

py::tuple expand(const Structure& structure, const Array<int64_t>& splits,
                 const NarrowedArray<int32_t>& rows) {
  check_splits(splits, rows.size());
  require(splits.size() - 1 == num_arcs(structure));
  return for_each_graph(structure, [&](const alg::Graph& graph, Output& out) {
    alg::expand(graph, splits.data(), rows.data(), out);
  });
}

py::tuple unite(const Structure& structure) {
  const std::vector<alg::Graph> graphs = read_graphs(structure);
  return build_graphs([&](Output& out) { alg::unite(graphs, out); });
}

py::tuple concat(const Structure& structure, const std::vector<std::vector<size_t>>& rows) {
  const std::vector<alg::Graph> graphs = read_graphs(structure);
  return build_graphs([&](Output& out) {
    for (const auto& row : rows) {
      std::vector<const alg::Graph*> parts;
      parts.reserve(row.size());
      for (const size_t n : row) parts.push_back(&graphs.at(n));
      alg::concat(parts, out);
    }
  });
}

py::tuple intersect(const Structure& a, const Structure& b,
                    const std::vector<std::pair<size_t, size_t>>& pairs, bool epsilon_is_special,
                    int64_t max_arcs) {
  const std::vector<alg::Graph> graphs_a = read_graphs(a);
  const std::vector<alg::Graph> graphs_b = read_graphs(b);
  return build_graphs([&](Output& out) {
    out.max_arcs = max_arcs;
    const std::vector<alg::Matcher> left(graphs_a.begin(), graphs_a.end());
    const std::vector<alg::Matcher> right(graphs_b.begin(), graphs_b.end());
    for (const auto& [i, j] : pairs) {
      alg::intersect(left.at(i), right.at(j), epsilon_is_special, out);
    }
  });
}

py::tuple remove_epsilon(const Structure& structure, const Array<double>& scores,
                         const Array<bool>& words, int64_t max_arcs) {
  const double* data = sized(scores, num_arcs(structure));
  const bool* writes = sized(words, num_arcs(structure));
  return for_each_graph(structure, [&](const alg::Graph& graph, Output& out) {
    out.max_arcs = max_arcs;
    alg::remove_epsilon(graph, data, writes, out);
  });
}

py::tuple remove_epsilon_log(const Structure& structure, const NarrowedArray<int32_t>& marks,
                             const Array<bool>& words, int64_t max_arcs) {
  const int32_t* data = sized(marks, num_arcs(structure));
  const bool* writes = sized(words, num_arcs(structure));
  alg::EpsilonSums sums;
  sums.num_input_arcs = num_arcs(structure);
  const py::tuple result = for_each_graph(structure, [&](const alg::Graph& graph, Output& out) {
    out.max_arcs = max_arcs;
    alg::remove_epsilon_log(graph, data, writes, out, sums);
  });
  return py::make_tuple(
      result, py::make_tuple(sums.num_nodes, give<int32_t>(sums.edges), give<int32_t>(sums.nodes),
                             give<int32_t>(sums.cycle_sizes), give<int32_t>(sums.cycle_arcs),
                             give<int32_t>(sums.inner_arcs), give<int32_t>(sums.inner_cells)));
}

py::tuple determinize(const Structure& structure, const Array<double>& scores,
                      const NarrowedArray<int32_t>& marks, double resolution, Semiring pushing,
                      int64_t max_steps) {
  const alg::DeterminizeOptions options{sized(scores, num_arcs(structure)),
                                        sized(marks, num_arcs(structure)), resolution, pushing,
                                        max_steps};
  std::vector<double> out_scores;
  const py::tuple result = for_each_graph(structure, [&](const alg::Graph& graph, Output& out) {
    alg::determinize(graph, options, out, out_scores);
  });
  return py::make_tuple(result, give<double>(out_scores));
}

}  // namespace

void bind_algorithms(py::module_& module) {
  const auto unary = [&](const char* name, void (*algorithm)(const alg::Graph&, Output&)) {
    module.def(name,
               [algorithm](const Structure& graphs) { return for_each_graph(graphs, algorithm); });
  };
  unary("fsa_arc_sort", alg::arc_sort);
  unary("fsa_top_sort", alg::top_sort);
  unary("fsa_connect", alg::connect);
  unary("fsa_closure", alg::closure);
  unary("fsa_reverse", alg::reverse);
  unary("fsa_add_epsilon_self_loops", alg::add_epsilon_self_loops);
  unary("fsa_remove_epsilon_self_loops", alg::remove_epsilon_self_loops);
  module.def("fsa_linear", &linear_fsa);
  module.def("fsa_ctc_graph", &ctc_graph);
  module.def("fsa_ctc_topo", &ctc_topo);
  module.def("fsa_trivial", &trivial_graph);
  module.def("fsa_expand", &expand);
  module.def("fsa_union", &unite);
  module.def("fsa_concat", &concat);
  module.def("fsa_intersect", &intersect);
  module.def("fsa_remove_epsilon", &remove_epsilon);
  module.def("fsa_remove_epsilon_log", &remove_epsilon_log);
  module.def("fsa_determinize", &determinize);
}

}  // namespace asrloss::python
