"""The training monitor, its figures across ranks, and callbacks for trainers."""
