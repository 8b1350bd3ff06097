from approxkl.study.kinds.control_variate import ControlVariateStudy as ControlVariateStudy  # MOVED
