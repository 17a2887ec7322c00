// Splits text into lines and fields. The file formats themselves are read in Python, from arrays.
#include <limits>
#include <string_view>

#include "fsa/interrupt.h"
#include "fsa/numbering.h"
#include "python/arrays.h"
#include "python/bindings.h"

namespace asrloss::python {
namespace {

constexpr double kNoNumber = std::numeric_limits<double>::quiet_NaN();

bool is_separator(char c) { return c == ' ' || c == '\t' || c == '\r' || c == '\n'; }

// Python's conversion, unlike strtod, heeds no locale. It stops at the separator or the NUL that
// follows every field.
double to_number(std::string_view field) {
  if (std::string_view("0123456789+-.iI").find(field[0]) == std::string_view::npos) {
    return kNoNumber;
  }
  char* end = nullptr;
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage)
  const double value = PyOS_string_to_double(field.data(), &end, nullptr);
  PyErr_Clear();
  return end == field.data() + field.size() ? value : kNoNumber;
}

// The distinct fields and their values; each field's place among them; and for the lines that are
// not blank, where their fields begin and how many line breaks come before them.
py::tuple split_rows(const py::bytes& utf8) {
  const std::string_view text = utf8;
  Numbering<std::string_view> known;
  py::list names;
  std::vector<double> numbers;
  std::vector<int64_t> ids;
  std::vector<int64_t> splits;
  std::vector<int64_t> lines;
  int64_t line = 0;
  for (size_t at = 0; at < text.size();) {
    if (is_separator(text[at])) {
      line += text[at++] == '\n' ? 1 : 0;
      continue;
    }
    const size_t first = at;
    while (at < text.size() && !is_separator(text[at])) ++at;
    const std::string_view field = text.substr(first, at - first);
    if (lines.empty() || lines.back() != line) {
      lines.push_back(line);
      splits.push_back(static_cast<int64_t>(ids.size()));
    }
    ids.push_back(known.number(field));
    if (ids.back() == static_cast<int64_t>(numbers.size())) {
      names.append(py::str(field));
      numbers.push_back(to_number(field));
    }
    poll_interrupt();
  }
  splits.push_back(static_cast<int64_t>(ids.size()));
  return py::make_tuple(names, give<double>(numbers), give<int64_t>(ids), give<int64_t>(splits),
                        give<int64_t>(lines));
}

}  // namespace

void bind_fields(py::module_& module) { module.def("split_rows", &split_rows); }

}  // namespace asrloss::python
