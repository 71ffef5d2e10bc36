// Cuts a matrix product into numbered tasks.
#pragma once

#include "matrix.h"

namespace exlkit {

// A task is a few strips times one batch of rows. The matrix is cut into panels, and tasks are
// numbered by panel, then by batch, and then by strip. So the batches after the first find a panel
// in the caches. Otherwise each would read the matrix from memory, which many cores would outrun.
class StripTasks {
public:
    // Consecutive tasks of one panel and one batch.
    struct Run {
        int tasks, first_row, first_strip, end_strip;
    };

    StripTasks(int strips, size_t strip_bytes, int rows)
        : strips_(strips),
          strips_per_task_(int(std::clamp<size_t>(kTaskBytes / strip_bytes, 1, strips))),
          task_bytes_(strips_per_task_ * strip_bytes),
          tasks_per_batch_(ceil_div(strips, strips_per_task_)),
          batches_(ceil_div(rows, kBatchRows)),
          panel_width_(batches_ > 1 ? int(std::max<size_t>(kPanelBytes / task_bytes_, 1))
                                    : tasks_per_batch_) {}

    int count() const { return tasks_per_batch_ * batches_; }
    size_t task_bytes() const { return task_bytes_; }

    // The longest run that starts at task `first`, and does not include task `end`.
    Run run_from(int first, int end) const {
        const int panel_start = first / (panel_width_ * batches_) * panel_width_;
        const int width = std::min(panel_width_, tasks_per_batch_ - panel_start);
        const int in_panel = first - panel_start * batches_;
        const int batch = in_panel / width, column = in_panel % width;
        const int tasks = std::min(end - first, width - column);
        const int first_strip = (panel_start + column) * strips_per_task_;
        const int end_strip = std::min(first_strip + tasks * strips_per_task_, strips_);
        return {tasks, batch * kBatchRows, first_strip, end_strip};
    }

private:
    // Weights read by one task: enough to hide the cost of claiming it, few enough to balance
    // threads.
    static constexpr size_t kTaskBytes = 24 << 10;
    // A panel must fit one core's share of the caches. Smaller ones read the activations more
    // often.
    static constexpr size_t kPanelBytes = 1024 << 10;

    int strips_, strips_per_task_;
    size_t task_bytes_;
    int tasks_per_batch_, batches_;
    int panel_width_;  // in tasks of one batch
};

}  // namespace exlkit
