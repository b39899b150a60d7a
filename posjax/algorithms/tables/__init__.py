"""Tables in which each cell reads fixed neighbours, through a maximum of minima of linear forms.

`pairs/` has the dynamic programs on two sequences, and `quantiles/` the running quantiles.
"""
