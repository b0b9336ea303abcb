/* cuBLASLt's product of F16 matrices into FP32, held to the rules of its documentation. Matrices
 * are column-major. */
#include <vector>

#include "tests/simt/simt.h"

#include <cublasLt.h>

using namespace simt;

struct SimtBlas {};

struct SimtOperation {
    int32_t transpose_a = CUBLAS_OP_N;
};

struct SimtPreference {
    uint64_t workspace_bytes = 0;
};

struct SimtLayout {
    cudaDataType_t type;
    uint64_t rows, columns, stride;

    size_t element_bytes() const {
        return type == CUDA_R_16F ? 2 : 4;
    }

    size_t bytes() const {
        return ((columns - 1) * stride + rows) * element_bytes();
    }
};

namespace {

/* What the heuristic assumes of every pointer unless it is told otherwise. */
constexpr size_t POINTER_ALIGNMENT = 256;

template <class T> cublasStatus_t create(T **object, T value = {}) {
    *object = new T(value);
    return CUBLAS_STATUS_SUCCESS;
}

template <class T> cublasStatus_t destroy(T *object) {
    delete object;
    return CUBLAS_STATUS_SUCCESS;
}

template <class T> cublasStatus_t set(T &attribute, const void *value, size_t bytes) {
    SIMT_EXPECT(bytes == sizeof attribute, "cuBLASLt: an attribute of %zu bytes was given %zu",
                sizeof attribute, bytes);
    memcpy(&attribute, value, bytes);
    return CUBLAS_STATUS_SUCCESS;
}

cublasLtMatmulAlgo_t check_shapes(const SimtOperation &operation, const SimtLayout &a,
                                  const SimtLayout &b, const SimtLayout &c, const SimtLayout &d) {
    SIMT_EXPECT(operation.transpose_a == CUBLAS_OP_T,
                "cuBLASLt: only a transposed A works for every type on every GPU");
    SIMT_EXPECT(a.type == CUDA_R_16F && b.type == CUDA_R_16F && c.type == CUDA_R_32F &&
                    d.type == CUDA_R_32F,
                "cuBLASLt: these types are not emulated");
    SIMT_EXPECT(a.rows == b.rows && d.rows == a.columns && d.columns == b.columns &&
                    c.rows == d.rows && c.columns == d.columns,
                "cuBLASLt: the shapes don't agree");
    for (const SimtLayout *layout : {&a, &b, &c, &d})
        SIMT_EXPECT(layout->stride * layout->element_bytes() % 16 == 0,
                    "cuBLASLt: a leading dimension is not aligned for tensor cores");
    return {d.rows, d.columns, a.rows, 0};
}

void open_operand(const void *start, size_t bytes) {
    SIMT_EXPECT((uintptr_t)start % POINTER_ALIGNMENT == 0, "cuBLASLt: a misaligned pointer");
    SIMT_EXPECT(open_memory(start, bytes), "cuBLASLt: an operand out of bounds");
}

std::vector<float> widen(const void *matrix, const SimtLayout &layout) {
    open_operand(matrix, layout.bytes());
    std::vector<float> values;
    values.reserve(layout.rows * layout.columns);
    for (size_t column = 0; column < layout.columns; column++)
        for (size_t row = 0; row < layout.rows; row++)
            values.push_back(ptx::half_to_float(
                static_cast<const uint16_t *>(matrix)[column * layout.stride + row]));
    return values;
}

float dot(const float *a, const float *b, size_t count) {
    constexpr size_t WAYS = 8; /* so that it vectorises */
    float sums[WAYS] = {}, total = 0;
    size_t at = 0;
    for (; at + WAYS <= count; at += WAYS)
        for (size_t i = 0; i < WAYS; i++)
            sums[i] += a[at + i] * b[at + i];
    for (; at < count; at++)
        total += a[at] * b[at];
    for (float sum : sums)
        total += sum;
    return total;
}

} // namespace

const char *cublasLtGetStatusString(cublasStatus_t) {
    return "an emulated error";
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) {
    return create(handle);
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
    return destroy(handle);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *operation, cublasComputeType_t,
                                        cudaDataType_t scale_type) {
    SIMT_EXPECT(scale_type == CUDA_R_32F, "cuBLASLt: FP32 sums take FP32 scales");
    return create(operation);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t, const void *value,
                                              size_t bytes) {
    return set(operation->transpose_a, value, bytes);
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
    return destroy(operation);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *layout, cudaDataType_t type,
                                          uint64_t rows, uint64_t columns, int64_t stride) {
    SIMT_EXPECT(rows && columns && stride >= (int64_t)rows, "cuBLASLt: an impossible layout");
    return create(layout, {type, rows, columns, (uint64_t)stride});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
    return destroy(layout);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *preference) {
    return create(preference);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t,
                                                    const void *value, size_t bytes) {
    return set(preference->workspace_bytes, value, bytes);
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
    return destroy(preference);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle,
                                              cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t *results,
                                              int *found) {
    SIMT_EXPECT(handle && wanted > 0, "cuBLASLt: no handle, or no room for an algorithm");
    results[0] = {check_shapes(*operation, *a, *b, *c, *d), CUBLAS_STATUS_SUCCESS};
    results[0].algo.workspace_bytes = preference->workspace_bytes;
    *found = 1;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                              const void *alpha, const void *a, cublasLtMatrixLayout_t a_layout,
                              const void *b, cublasLtMatrixLayout_t b_layout, const void *beta,
                              const void *c, cublasLtMatrixLayout_t c_layout, void *d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t *algo,
                              void *workspace, size_t workspace_bytes, cudaStream_t stream) {
    cublasLtMatmulAlgo_t shape =
        check_shapes(*operation, *a_layout, *b_layout, *c_layout, *d_layout);
    SIMT_EXPECT(handle && algo->m == shape.m && algo->n == shape.n && algo->k == shape.k,
                "cuBLASLt: the algorithm was chosen for another product");
    SIMT_EXPECT(workspace_bytes >= algo->workspace_bytes, "cuBLASLt: less workspace than promised");
    SIMT_EXPECT(c != d || c_layout->stride == d_layout->stride,
                "cuBLASLt: C and D are one matrix with two layouts");
    SIMT_EXPECT(*static_cast<const float *>(beta) == 0, "cuBLASLt: only beta = 0 is emulated");
    enqueue(stream, [=, scale = *static_cast<const float *>(alpha), left = *a_layout,
                     right = *b_layout, result = *d_layout] {
        open_operand(workspace, workspace_bytes);
        open_operand(d, result.bytes());
        std::vector<float> x = widen(a, left), y = widen(b, right);
        for (size_t n = 0; n < shape.n; n++)
            for (size_t m = 0; m < shape.m; m++)
                static_cast<float *>(d)[n * result.stride + m] =
                    scale * dot(&x[m * shape.k], &y[n * shape.k], shape.k);
    });
    return CUBLAS_STATUS_SUCCESS;
}
