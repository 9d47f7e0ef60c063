"""Baidu's LAC with its trained model, through its own `run`, which calls a Fluid predictor."""

from __future__ import annotations

import statistics
import time

WORKLOADS = ("lac_singly", "lac_batched")
_PASSES, _COPIES_A_BATCH = 21, 4
_SENTENCES = (
    "今天的天气很好",
    "他昨天从上海坐火车去了杭州",
    "请把这份报告在星期五之前交给王经理",
    "图书馆新买了三千多本关于历史和地理的书",
    "我们学校的足球队在去年的比赛中得了第二名",
    "这家餐厅的鱼做得特别好吃所以每天晚上都有很多人排队",
    "长江是中国最长的河流",
    "李老师说明天上午九点在二楼的会议室开会",
    "研究人员发现每天散步半个小时有助于改善睡眠的质量",
    "你知道去火车站怎么走吗",
    "由于连续下了三天大雨通往山区的几条公路暂时关闭有关部门正在组织人员抢修",
    "这台电脑的价格比上个月便宜了五百元",
    "孩子们在公园里放风筝",
    "公司计划明年在深圳和成都各开一家新的研发中心并且招聘两百名工程师",
    "她一边听音乐一边给远方的朋友写信",
    "春节期间很多人回到家乡和父母一起吃年夜饭",
)


def ms_a_sentence(name: str, side: str) -> float:
    """The median pass over the sentences, one by one or in a batch of 64, from text to tags."""
    if side != "fluid":
        import lodflow.fluid

        lodflow.fluid.install()
    from LAC import LAC

    model, times = LAC(mode="lac"), []
    batch = _SENTENCES * _COPIES_A_BATCH
    for _ in range(_PASSES):
        start = time.perf_counter()
        if name == "lac_batched":
            count = len(model.run(list(batch)))
        else:
            count = len([model.run(sentence) for sentence in _SENTENCES])
        times.append((time.perf_counter() - start) / count)
    return 1e3 * statistics.median(times)
