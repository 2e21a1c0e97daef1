"""`--lr auto`: chooses the peak learning rate from short trials on the job's own workers."""
