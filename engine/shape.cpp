// Shapes and dtypes as text, and a Shape's errors.
#include "engine/shape.h"

#include <ostream>

#include "engine/dtype.h"
#include "engine/dtype_table.h"
#include "engine/require.h"

namespace shoal {

void Shape::too_long() const {
  detail::fail("Shape: {} cannot take another entry: a tensor has at most {} dimensions.", *this, max_size);
}

void Shape::out_of_range(std::int64_t index) const { detail::fail("Shape: {} has no entry {}.", *this, index); }

std::string detail::text(const Shape& shape) { return "[" + listed(shape, ", ") + "]"; }

std::string detail::text(DType dtype) { return facts_of(dtype).name; }

std::ostream& operator<<(std::ostream& stream, const Shape& shape) { return stream << detail::text(shape); }
std::ostream& operator<<(std::ostream& stream, DType dtype) { return stream << detail::text(dtype); }

}  // namespace shoal
