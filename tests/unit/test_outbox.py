"""A supervisor's messages to a driver that does not read for a while."""

from optuna_mn._cluster.wire import messages, outbox, tcp


def test_little_is_on_its_way_at_a_time_and_nothing_is_lost_or_overtaken():
    sent, decoder, received = [], tcp.Decoder(), []
    box = outbox.Outbox(sent.append)
    reports = [(step, step / 7, step / 7) for step in range(10_000)]
    for report in reports[:5000]:
        box.put(messages.Reports([report]))
        box.put(messages.Printed())
    box.put(messages.Reports(reports[5000:]))
    box.put(messages.Exited(0))

    rounds = 0
    while sent:
        data, sent[:], rounds = b"".join(sent), [], rounds + 1
        assert len(data) < 2 * outbox.WINDOW
        received += decoder.feed(data)
        if received[-1] == messages.Receipt():
            box.on_receipt()

    parts = [each.reports for each in received if isinstance(each, messages.Reports)]
    assert [report for part in parts for report in part] == reports
    assert [each for each in received if each != messages.Receipt()][-1] == messages.Exited(0)
    assert rounds < 15
