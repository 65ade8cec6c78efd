"""Calling a submission's functions as the benchmark does, outside any trial."""

import numpy as np

KEY = np.zeros(2, np.uint32)


class Stepper:
    def __init__(self, functions, workload, point, params=None, model_state=None):
        if params is None:
            params, model_state = workload.init_model_fn(KEY)
        self.functions, self.workload, self.point = functions, workload, point
        self.params, self.model_state, self.steps = params, model_state, 0
        self.state = functions.init_optimizer_state(workload, params, model_state, point, KEY)

    def _call(self, function, **more):
        self.state, self.params, self.model_state = function(
            workload=self.workload,
            current_param_container=self.params,
            current_params_types=self.workload.model_params_types,
            model_state=self.model_state,
            hyperparameters=self.point,
            loss_type=None,
            optimizer_state=self.state,
            eval_results=[],
            global_step=self.steps,
            rng=KEY,
            **more,
        )

    def step(self, batch):
        self._call(self.functions.update_params, batch=batch)
        self.steps += 1

    def prepare_for_eval(self):
        self._call(self.functions.prepare_for_eval)
