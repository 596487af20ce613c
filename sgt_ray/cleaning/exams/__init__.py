"""`decontaminate`: keeping the questions of exams out of the data."""
