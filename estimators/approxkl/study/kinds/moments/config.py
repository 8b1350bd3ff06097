from approxkl.study.kinds.moments import MomentsStudy as MomentsStudy  # MOVED
