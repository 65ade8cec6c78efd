"""The one training step of each framework, written against the official submission API.

`algoray new` joins these files into a submission that the official runner takes. So they import
only each other and `spec`, their global names must differ, and whatever else they want of algoray
they ask of the workload, with a default for a workload that lacks it.
"""
