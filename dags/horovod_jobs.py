"""Airflow DAGs that run a script or a function on two workers: `model.fit`, PyTorch and Gymnasium."""

from airflow.sdk import DAG, task

from starloom.operators.commands import HorovodJobOperator

FASHION = {"fashion": "/usr/share/datasets/fashion-mnist"}

with DAG("keras_fit", description="Keep model.fit, on Fashion-MNIST.", tags=["starloom"]):
    HorovodJobOperator(
        task_id="fit", name="fashion-fit", command="python -m workloads.keras_fit", inputs=FASHION, workers=2
    )

with DAG(
    "torch_ddp", description="Needs a Python with torch.", params={"python": "python"}, tags=["starloom"]
):
    HorovodJobOperator(
        task_id="ddp",
        name="fashion-torch",
        command=["{{ params.python }}", "workloads/torch_ddp.py"],
        inputs=FASHION,
        workers=2,
    )

with DAG("cartpole", description="Reinforcement learning. Needs gymnasium.", tags=["starloom"]):

    @task.horovod(workers=2)
    def cartpole(rounds: int) -> float:
        from workloads.cartpole import learn

        return float(learn(rounds))

    cartpole(40)
